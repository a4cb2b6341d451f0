"""Finds, fingerprints and imports the code that a sweep file names."""
