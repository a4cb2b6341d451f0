"""Decodes image files to uint8 arrays. Training and prediction both use this module, so they preprocess alike."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from hpo.core.errors import InputError
from hpo.datasets.deep_colour import decode_one_byte, is_deep_colour, read_deep_colour
from hpo.datasets.image_set import Pixels

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
}
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, TIFF, PPM, PGM, AVIF or HEIC"
UNREAD_SUFFIXES = {".gif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
"""Image formats that are not read from folders. Skipping such a file gives a warning, unlike skipping a non-image."""
MAX_PIXELS = 150_000_000
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")

Levels = tuple[float, float]
"""The values of an image of more than 8 bits that become black and white."""

# MAX_PIXELS replaces Pillow's decompression-bomb warning, whose threshold is below the size of some phone photos.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow's warnings about damaged metadata do not say which file is meant. Damaged pixel data still raises.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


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
def opened(name: Path | str, content: IO[bytes] | None = None) -> Iterator[Image.Image]:
    """Opens the image file `name`, or the stream `content` if given, without decoding the pixels yet.

    Errors from opening, or from decoding inside the `with` block, become an `InputError` that mentions `name`.
    """
    too_large = InputError(f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit. Shrink or remove it.")
    formats = _formats()
    try:
        with Image.open(content or name, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (InputError, MemoryError):
        raise
    except IsADirectoryError:
        raise UnreadableImageError(f"{name} is a folder. Name the images in it, as in {Path(name, '*')}.") from None
    except UnidentifiedImageError:
        raise UnreadableImageError(f"{name} is not a {FORMAT_NAMES} image.") from None
    except Exception as error:  # Pillow raises many exception types for a damaged file, from OSError to struct.error.
        raise UnreadableImageError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def is_grey(image: Image.Image) -> bool:
    return image.mode in _GREY_MODES


def is_deep(image: Image.Image) -> bool:
    """Whether the image has more than 8 bits a value."""
    return image.mode.startswith(("I", "F")) or is_deep_colour(image)


def to_pixels(
    image: Image.Image, size: int, channels: int, resize: str = "crop", levels: Levels | None = None
) -> Pixels:
    """Converts an image to a uint8 array of shape (size, size, channels).

    Applies the EXIF rotation, reduces the depth to 8 bits, and puts transparent parts on white. Then `resize` makes
    the image square: `crop` keeps its centre, `squash` scales each side on its own, and `pad` adds black borders.
    """
    return to_square(upright(image, size, channels, levels), size, resize)


def upright(image: Image.Image, size: int, channels: int, levels: Levels | None) -> Image.Image:
    """The decoded image in 8-bit grey or RGB, with enough detail for a square of side `size`."""
    image.draft(None, (2 * size, 2 * size))  # Lets JPEG skip detail that scaling would discard.
    if not is_deep_colour(image):
        image = ImageOps.exif_transpose(image)
    elif levels:
        colours, alpha = np.dsplit(read_deep_colour(image), [3])
        image = Image.fromarray(np.dstack([_in_8_bits(colours, levels), _in_8_bits(alpha, (0, 65535))]))
    else:
        image = decode_one_byte(image, lower=False)
    if is_deep(image):
        # Pillow's own conversion clips at 255, which turns most 16-bit images white.
        values = np.asarray(image, dtype=np.float32)
        full_range = 0, 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(_in_8_bits(values, levels or full_range))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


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
