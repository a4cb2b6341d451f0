"""Reads all 16 bits of a colour PNG or TIFF.

Pillow has no mode for such an image, and keeps the upper byte of each value. That leaves a 12-bit scan with 16 levels.
Told that the file has the opposite byte order, it keeps the lower byte, so decoding twice gives both.
"""

import re
import sys

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

_OPPOSITE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep_colour(image: Image.Image) -> bool:
    """Whether this is such a file, and is not decoded yet."""
    tiles = image.tile if isinstance(image, ImageFile.ImageFile) and image.format in ("PNG", "TIFF") else []
    return bool(tiles and re.fullmatch("RGB[AX]?;16[BLN]", _arguments(tiles[0].args)[0]))


def read_deep_colour(image: Image.Image) -> NDArray[np.uint16]:
    """The upright (height, width, channel) values, with alpha last if there is any. `image` stays undecoded."""
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    upper, lower = Image.open(image.fp), Image.open(image.fp)
    for index, tile in enumerate(lower.tile):
        raw_mode, *rest = _arguments(tile.args)
        swapped = raw_mode[:-1] + _OPPOSITE_ORDER[raw_mode[-1]]
        lower.tile[index] = tile._replace(args=(swapped, *rest) if rest else swapped)
    high, low = (np.asarray(ImageOps.exif_transpose(each), dtype=np.uint16) for each in (upper, lower))
    return (high << 8 | low).astype(np.uint16)


def _arguments(of_a_tile: object) -> tuple[str, ...]:
    """The decoder's arguments, of which the first is the raw mode. A PNG has that alone."""
    return of_a_tile if isinstance(of_a_tile, tuple) else (str(of_a_tile),)
