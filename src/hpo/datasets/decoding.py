"""Decodes image files to uint8 arrays. Training and prediction both use this module, so they preprocess alike."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from hpo.core.errors import InputError
from hpo.datasets.arrays import Pixels
from hpo.datasets.scans import TIFF_SIGNATURES, Scan, array_scan, deep_scan, orientation_of, tiff_scan

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
}
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, TIFF, PPM, PGM, AVIF or HEIC"
UNREAD_SUFFIXES = {".gif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
"""Image formats that are not read from folders. Skipping such a file gives a warning, unlike skipping a non-image."""
MAX_PIXELS = 150_000_000
_GREY_MODES = ("1", "L", "LA")
_LARGE_PIXELS = 30_000_000
_DARKEST_WHITE = 200
ON_BLACK = "hpo.on_black"
"""The key in a decoded image's `info` that says whether its transparent parts became black."""
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `ImageOps.exif_transpose` also writes the metadata again, and fails on a mistyped tag."""

Encoded = Image.Image | Scan
Levels = tuple[float, float]
"""The values of an image of more than 8 bits that become black and white."""

# MAX_PIXELS replaces Pillow's decompression-bomb warning, whose threshold is below the size of some phone photos.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow's warnings about damaged metadata do not say which file is meant. Damaged pixel data still raises.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class UnreadableImageError(InputError):
    """A file cannot be opened or decoded as an image. Loading a dataset skips such files with a warning."""


@cache
def _formats() -> tuple[str, ...]:
    """Pillow's names of the formats that are opened. Training on decoded images does without pillow-heif."""
    from pillow_heif import register_heif_opener

    Image.init()
    register_heif_opener()
    return "JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF"


@contextmanager
def opened(name: Path | str, content: IO[bytes] | None = None) -> Iterator[Encoded]:
    """Opens the image file `name`, or the stream `content` if given, without decoding the pixels yet.

    Errors from opening, or from decoding inside the `with` block, become an `InputError` that mentions `name`.
    """
    too_large = InputError(f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit. Shrink or remove it.")
    formats = _formats()
    try:
        # Given a path, Pillow would map an uncompressed TIFF into memory, and scramble one that is stored sideways.
        with ExitStack() as stack:
            file = content or stack.enter_context(Path(name).open("rb"))
            file.seek(0)
            is_tiff = file.read(4) in TIFF_SIGNATURES
            file.seek(0)
            image: Encoded | None = tiff_scan(str(name), file) if is_tiff else None
            image = image or Image.open(file, formats=formats)
            if math.prod(image.size) * (image.pages if isinstance(image, Scan) else 1) > MAX_PIXELS:
                raise too_large
            yield image if isinstance(image, Scan) else deep_scan(str(name), image) or image
    except Image.DecompressionBombError:
        raise too_large from None
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"The memory ran out while {name} was decoded. Shrink or remove it.") from None
    except IsADirectoryError:
        raise UnreadableImageError(f"{name} is a folder. Name the images in it, as in {Path(name, '*')}.") from None
    except UnidentifiedImageError:
        raise UnreadableImageError(f"{name} is not a {FORMAT_NAMES} image.") from None
    except Exception as error:  # Pillow raises many exception types for a damaged file, from OSError to struct.error.
        raise UnreadableImageError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def is_grey(image: Encoded) -> bool:
    return image.bands < 3 if isinstance(image, Scan) else image.mode in _GREY_MODES


def is_deep(image: Encoded) -> bool:
    """Whether the image has more than 8 bits a value."""
    return isinstance(image, Scan) and image.is_deep


def to_pixels(
    image: Encoded,
    size: int,
    channels: int,
    resize: str = "crop",
    levels: Levels | None = None,
    bands: Sequence[int] | None = None,
) -> Pixels:
    """Converts an image to a uint8 array of shape (size, size, channels).

    Applies the EXIF rotation, reduces the depth to 8 bits, and fills in transparent parts. Then `resize` makes the
    image square: `crop` keeps its centre, `squash` scales each side on its own, and `pad` adds black borders.
    """
    return to_square(upright(image, size, channels, levels, bands), size, resize)


def upright(
    image: Encoded, size: int, channels: int, levels: Levels | None, bands: Sequence[int] | None = None
) -> Image.Image:
    """The decoded image in 8-bit grey or RGB, with enough detail for a square of side `size`."""
    if not isinstance(image, Scan):
        image = deep_scan("The image", image) or image
    if not isinstance(image, Scan):
        image.draft(None, (2 * size, 2 * size))  # Lets JPEG skip detail that scaling would discard.
        orientation, image = orientation_of(image), _reduced(image, 2 * size)
        if bands:
            values = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode in ("P", "1") else image))
            image = replace(array_scan("An image", values), orientation=orientation)
    if isinstance(image, Scan):
        orientation, image = image.orientation, _scan_in_8_bits(image, levels, bands)
    if isinstance(orientation, int) and orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def _reduced(image: Image.Image, side: int) -> Image.Image:
    """Shrinks a very large image towards `side`, a strip at a time, so that no later step copies it at full size."""
    factor = min(image.size) // side
    if math.prod(image.size) < _LARGE_PIXELS or factor < 2:
        return image
    mode = "RGBA" if image.has_transparency_data else "L" if is_grey(image) else "RGB"
    small, rows = Image.new(mode, (image.width // factor, image.height // factor)), 16
    for top in range(0, small.height, rows):
        box = 0, top * factor, small.width * factor, min(top + rows, small.height) * factor
        small.paste(image.crop(box).convert(mode).reduce(factor), (0, top))
    return small


def _on_a_ground(image: Image.Image) -> Image.Image:
    """Puts an RGBA image on white or, if all that it shows is nearly white itself, on black."""
    alpha = image.getchannel("A")
    shown = image.convert("L").histogram(mask=alpha.point(lambda level: 255 * (level > 32)))
    is_white = any(shown) and not any(shown[:_DARKEST_WHITE])
    ground = Image.new("RGBA", image.size, "black" if is_white else "white")
    ground.info[ON_BLACK] = is_white and any(alpha.histogram()[:255])
    return Image.alpha_composite(ground, image)


def _scan_in_8_bits(scan: Scan, levels: Levels | None, bands: Sequence[int] | None) -> Image.Image:
    colours, alpha = scan.colours_and_alpha(bands)
    if scan.is_deep:
        full_range = 0, 65535 if colours.dtype.kind != "f" else 1 if np.nanmax(colours) <= 1 else 255
        colours = _in_8_bits(colours, levels or full_range)
    if alpha is not None:
        colours = np.dstack([colours, _in_8_bits(alpha, (0, np.iinfo(alpha.dtype).max))])
    return from_array(np.ascontiguousarray(colours))


def _in_8_bits(values: NDArray[np.number], levels: Levels) -> Pixels:
    low, high = levels
    clipped = np.nan_to_num(np.asarray(values, dtype=np.float32).clip(low, high), nan=low)
    return np.asarray(((clipped - low) * (255 / (high - low))).round(), dtype=np.uint8)


def to_square(image: Image.Image, size: int, resize: str) -> Pixels:
    if resize == "crop":
        square = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    elif resize == "squash":
        square = image.resize((size, size), Image.Resampling.BICUBIC)
    else:  # `ImageOps.pad` fails on an image so thin that it would round to no pixels.
        width, height = (max(1, round(size * side / max(image.size))) for side in image.size)
        square = Image.new(image.mode, (size, size))
        square.paste(
            image.resize((width, height), Image.Resampling.BICUBIC), ((size - width) // 2, (size - height) // 2)
        )
    return np.asarray(square).reshape(size, size, -1)


def from_array(pixels: Pixels) -> Image.Image:
    """A PIL image from one (height, width, channel) array."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
