"""The types that the sweep and its tasks share, with their errors, digests and text forms. Reads no file."""
