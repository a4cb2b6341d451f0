"""Any program as a sweep's task: each trial gets its values as arguments, and prints its results."""
