"""A user's Ray Tune function as a sweep's task."""
