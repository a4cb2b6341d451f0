"""Writes a first sweep file, from the user's images or from a Weights & Biases sweep."""
