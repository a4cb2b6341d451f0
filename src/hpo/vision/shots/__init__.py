"""Finds other shots of one scene among the images of a set: crops, turns, exposures and neighbouring frames.

A network's features say which images are worth comparing, and laying one over the other decides. Features alone cannot:
two drawings of one letter lie closer together than two crops of one photo.
"""
