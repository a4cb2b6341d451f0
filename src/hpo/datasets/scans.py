"""Reads the images that Pillow has no mode for: those of more than 8 bits a value, or with other bands than a photo."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from hpo.core.errors import InputError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
"""Values of a TIFF's PhotometricInterpretation."""

Values = NDArray[Any]
"""(height, width, band)"""


@dataclass(frozen=True)
class Scan:
    """Such an image, whose values are not read yet."""

    name: str
    size: tuple[int, int]
    bands: int
    """Those of one page."""
    is_deep: bool
    read: Callable[[], Values]
    """Gives the bands of all pages."""
    pages: int = 1
    has_alpha: bool = False
    """Whether the file says that its last band is transparency."""
    orientation: object = None
    no_data: float | None = None
    """The value that a GeoTIFF gives the pixels that were not measured."""

    def colours_and_alpha(self, chosen: Sequence[int] | None) -> tuple[Values, Values | None]:
        """The `chosen` bands, counted from 1. By default they are the first page's grey or colours, with its alpha."""
        if chosen:
            if max(chosen) > self.bands * self.pages:
                raise InputError(f"{self.name} has {self.bands * self.pages} band(s), so it lacks band {max(chosen)}.")
            return self.read()[..., [band - 1 for band in chosen]], None
        if self.bands > 4 or (self.bands == 2 and not self.has_alpha):
            raise InputError(too_many_bands(self.name, self.bands))
        values = self.read()[..., : self.bands]
        alpha = values[..., -1:] if self.has_alpha and _is_transparency(values[..., -1]) else None
        return values[..., : 3 if self.bands > 2 else 1], alpha


def too_many_bands(name: str, bands: int) -> str:
    return (
        f"{name} has {bands} bands or pages, and a model takes one or three. Choose them, counted from 1, as in "
        f"--set 'data.bands={[3, 2, 1] if bands > 2 else [1]}'."
    )


def _is_transparency(band: Values) -> bool:
    """Many programs tag any fourth band as alpha, infrared too. Real alpha is even, or mostly clear and opaque."""
    if band.dtype.kind != "u":
        return False
    opaque = np.count_nonzero(band == np.iinfo(band.dtype).max)
    return bool(band.min() == band.max() or (opaque and 2 * (opaque + np.count_nonzero(band == 0)) >= band.size))


def tiff_scan(name: str, file: IO[bytes]) -> Scan | None:
    """None for a TIFF that is one ordinary picture."""
    import tifffile

    tiff = tifffile.TiffFile(file)
    first = tiff.pages.first
    if (
        first.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        or first.bitspersample < 8
        or first.dtype is None
    ):
        return None
    # Any smaller pages are previews.
    pages = [page for page in tiff.pages if (page.shape, page.dtype) == (first.shape, first.dtype)]
    is_deep = first.dtype != np.uint8
    if not is_deep and len(pages) == 1 and first.samplesperpixel == (3 if first.photometric == _RGB else 1):
        return None

    def with_black_lowest(values: Any) -> Any:
        if first.photometric != _WHITE_IS_ZERO:
            return values
        return 2**first.bitspersample - 1 - values if np.dtype(first.dtype).kind == "u" else -values

    def read() -> Values:
        planes = [np.moveaxis(page.asarray().reshape(first.shaped)[:, 0], 0, -1) for page in pages]
        values = np.concatenate([each.reshape(first.imagelength, first.imagewidth, -1) for each in planes], axis=2)
        return np.asarray(with_black_lowest(values))

    try:  # tifffile's own `nodata` is 0 without the tag, and also for the lowest float32.
        no_data = with_black_lowest(float(first.tags.valueof("GDAL_NODATA", "")))
    except ValueError:
        no_data = None

    return Scan(
        name,
        (first.imagewidth, first.imagelength),
        first.samplesperpixel,
        is_deep,
        read,
        pages=len(pages),
        has_alpha=first.samplesperpixel in (2, 4) and any(first.extrasamples),
        orientation=first.tags.valueof("Orientation"),
        no_data=no_data,
    )


def deep_scan(name: str, image: Image.Image) -> Scan | None:
    """None unless Pillow has opened an image of more than 8 bits. Of one with several bands, it would keep only 8."""
    if image.mode.startswith(("I", "F")):
        return Scan(name, image.size, 1, True, lambda: np.asarray(image)[..., None], orientation=orientation_of(image))
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp):
        return None
    file, tile = image.fp, image.tile[0]

    def content(start: int) -> bytes:
        file.seek(start)
        return file.read()

    if image.format == "PNG" and ";16" in str(tile.args):
        from imagecodecs import png_decode

        bands, encoded = len(str(tile.args).partition(";")[0]), content(0)
        return Scan(name, image.size, bands, True, lambda: png_decode(encoded), 1, bands != 3, orientation_of(image))
    if image.format == "PPM" and isinstance(tile.args, tuple) and (largest := tile.args[-1]) > 255:
        shape = image.height, image.width, 3

        def read() -> Values:
            data = content(tile.offset)
            is_text = tile.codec_name == "ppm_plain"
            values = np.array(data.split(), int) if is_text else np.frombuffer(data, ">u2", math.prod(shape))
            return np.array((values.reshape(shape) * (65535 / largest)).round(), np.uint16)

        return Scan(name, image.size, 3, True, read)
    return None


def array_scan(name: str, values: Values) -> Scan:
    height, width, bands = values.shape
    return Scan(name, (width, height), bands, values.dtype != np.uint8, lambda: values, has_alpha=bands == 4)


def orientation_of(image: Image.Image) -> object:
    """The EXIF orientation that is yet to be applied. Pillow turns a TIFF by itself as it loads."""
    if image.format == "TIFF":
        image.load()
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError):  # Damaged metadata is no reason to lose the picture.
        return None
