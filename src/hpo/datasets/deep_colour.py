"""Reads all 16 bits of a colour PNG or TIFF.

Pillow has no mode for such an image, and keeps the upper byte of each value. That leaves a 12-bit scan with 16 levels.
Told that the file has the opposite byte order, it keeps the lower byte, so decoding twice gives both.
The exception is a compressed TIFF with a plane for each channel: Pillow gives the upper byte either way.
"""

import re
import sys

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

_OPPOSITE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep_colour(image: Image.Image) -> bool:
    """Whether this is such a file, and is not decoded yet."""
    tiles = image.tile if isinstance(image, ImageFile.ImageFile) and image.format in ("PNG", "TIFF") else []
    return bool(tiles and re.fullmatch("(RGB[AX]?|R);16[BLN]", _arguments(image, tiles[0].args)[0]))


def read_deep_colour(image: Image.Image) -> NDArray[np.uint16]:
    """The upright (height, width, channel) values, with alpha last if there is any. `image` stays undecoded."""
    upper, lower = (np.asarray(decode_one_byte(image, lower=each), dtype=np.uint16) for each in (False, True))
    return (upper << 8 | lower).astype(np.uint16)


def decode_one_byte(image: Image.Image, *, lower: bool) -> Image.Image:
    """The upright 8-bit image of each value's upper or lower byte. `image` stays undecoded."""
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    again = Image.open(image.fp)
    for index, tile in enumerate(again.tile):
        raw_mode, *rest = _arguments(again, tile.args)
        if lower:
            raw_mode = raw_mode[:-1] + _OPPOSITE_ORDER[raw_mode[-1]]
        again.tile[index] = tile._replace(args=(raw_mode, *rest) if rest else raw_mode)
    return ImageOps.exif_transpose(again)


def _arguments(image: Image.Image, of_a_tile: object) -> tuple[str, ...]:
    """The decoder's arguments, of which the first is the raw mode. A PNG has that alone."""
    raw_mode, *rest = of_a_tile if isinstance(of_a_tile, tuple) else (str(of_a_tile),)
    # Pillow takes the planes of an uncompressed TIFF for 8-bit ones, whatever their depth, and so decodes noise.
    if isinstance(image, TiffImageFile) and raw_mode in ("R", "G", "B", "A") and 16 in image.tag_v2[BITSPERSAMPLE]:
        raw_mode += ";16L" if image.tag_v2.prefix == b"II" else ";16B"
    return raw_mode, *rest
