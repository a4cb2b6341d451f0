"""Loading, exporting and predicting with a trained classifier."""
