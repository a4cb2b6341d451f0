"""The types that the sweep and its tasks share, and the few helpers that every package uses."""
