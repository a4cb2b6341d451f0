"""Reads a built-in dataset or the user's image files into split uint8 arrays, and serves augmented batches."""
