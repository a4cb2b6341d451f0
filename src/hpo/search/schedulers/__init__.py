"""Schedulers say how long each trial trains. There is one for a fixed number of epochs, and one for `epochs: auto`."""
