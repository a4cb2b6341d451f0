"""Works out the keys of `data` that describe a published dataset, from its names, its tables and some of its pixels.

Only `init`, and the commands that take images in place of a sweep file, guess. A sweep follows the keys.
"""
