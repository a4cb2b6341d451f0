"""From a named data set or the user's files to uint8 pixels, and from those to augmented batches."""
