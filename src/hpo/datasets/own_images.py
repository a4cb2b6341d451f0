"""Decodes the user's own images into the cache on first use."""

import base64
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.datasets.arrays import PixelFile, Pixels, Uncropped
from hpo.datasets.cache import Index, cached_pixels, require_room
from hpo.datasets.decoded import DecodedImages
from hpo.datasets.decoding import (
    MAX_PIXELS,
    ON_BLACK,
    UnreadableImageError,
    is_deep,
    is_grey,
    opened,
    to_square,
    upright,
)
from hpo.datasets.duplicates import ImageKeys, PixelKeys
from hpo.datasets.levels import common_levels, range_of
from hpo.datasets.manifest import Manifest, annotate, spelling_key
from hpo.datasets.parallel import read_in_parallel, size_and_times
from hpo.datasets.scans import Scan, too_many_bands
from hpo.datasets.signatures import SIGNATURE_SIZE, thumbnail
from hpo.datasets.source import ProgressCallback, Source
from hpo.datasets.splitting import planned_sizes

_SMALLEST_SIZE, _LARGEST_DEFAULT_SIZE = 4, 224
DECODER_VERSION = 6
"""Raised whenever some file decodes to other pixels than before, so that no cache serves the earlier ones."""
_UNREADABLE_FILES_NAMED = 20


def read_own_images(path: Path, manifest: Manifest, source: Source, progress: ProgressCallback) -> DecodedImages:
    """Decodes the images listed at `path`, unless they are cached. Unreadable files are left out with a warning."""
    files = manifest.files()
    # This raises for labels that cannot be split, before the slow decoding starts.
    planned_sizes(annotate(path, manifest.entries, multi_label=source.multi_label), source)
    options = _needs_uncropped(source), source.levels, source.bands, DECODER_VERSION
    pixels, index = cached_pixels(
        digest(str(path.resolve()), source.image_size, _largest_size(source), source.channels, source.resize),
        digest(files, list(map(size_and_times, files)), *options),
        lambda pixels_file: _decode_all(files, source, pixels_file, progress),
    )
    unreadable = {manifest.entries[position].path: reason for position, reason in index["unreadable"]}
    manifest = manifest.without(unreadable, "unreadable", unreadable_warnings(list(unreadable.values())))
    annotations, uncropped = annotate(path, manifest.entries, multi_label=source.multi_label), None
    signatures = np.frombuffer(base64.b64decode(index["signatures"]), np.uint8).reshape(-1, SIGNATURE_SIZE)
    if pixels.versions > 1:
        whole = PixelFile(pixels.path, pixels.shape, pixels.versions, version=1)
        uncropped = Uncropped(whole, np.array(index["aspect_ratios"], dtype=np.float32))
    return DecodedImages(
        pixels,
        annotations,
        index["digest"],
        ImageKeys.of_files(manifest.entries, index["pixel_hashes"], signatures),
        manifest,
        warnings=[
            *manifest.warnings,
            *similar_class_warnings(annotations.classes),
            *index["warnings"],
            *_lost_detail_warnings(index, source),
        ],
        uncropped=uncropped,
        levels=index["levels"] and tuple(index["levels"]),
    )


def unreadable_warnings(reasons: Sequence[str]) -> Iterator[str]:
    yield from (f"{reason} It is left out." for reason in reasons[:_UNREADABLE_FILES_NAMED])
    if len(reasons) > _UNREADABLE_FILES_NAMED:
        yield f"{len(reasons) - _UNREADABLE_FILES_NAMED:,} more file(s) cannot be read, and are left out."


@dataclass(frozen=True)
class ImageShapes:
    """What the headers of a dataset's files say."""

    sizes: list[tuple[int, int]]
    """The shorter and the longer side of each image."""
    is_grey: bool
    deep_files: list[str]
    """Those of more than 8 bits."""
    banded: Scan | None = None
    """The image with the most bands, if any has several pages, or is a scan with other than one or three bands."""

    def warnings_about_bands(self) -> list[str]:
        """For a set without `data.bands`. Raises an InputError if it cannot do without."""
        if (scan := self.banded) is None:
            return []
        if scan.pages > 1 or not (scan.bands == 4 or (scan.bands == 2 and scan.has_alpha)):
            raise InputError(too_many_bands(scan.name, scan.bands * scan.pages))
        return [
            f"{scan.name} has {scan.bands} bands. The last is used only where it is transparency. To train on it, "
            "choose the bands with data.bands."
        ]

    @property
    def elongation(self) -> float:
        """The median of the longer side over the shorter."""
        return statistics.median(longer / shorter for shorter, longer in self.sizes)

    def natural_size(self, resize: str, largest: int = _LARGEST_DEFAULT_SIZE) -> int:
        """The side of the square that keeps a usual image's detail, up to `largest`."""
        sides = [{"crop": short, "pad": long, "squash": math.isqrt(short * long)}[resize] for short, long in self.sizes]
        size = statistics.median_low(sides)
        if len(set(sides)) > 1 or (resize == "squash" and self.elongation > 1):
            size = max(16, size // 16 * 16)  # So that the usual patch sizes divide the size.
        return int(min(max(size, _SMALLEST_SIZE), largest))


def read_shapes(files: Sequence[str], progress: ProgressCallback) -> ImageShapes:
    results = list(progress(read_in_parallel(_header, files), len(files), "Reading headers"))
    headers = [header for header in results if not isinstance(header, UnreadableImageError)]
    if not headers:
        raise InputError(f"None of the {len(files)} images can be read. The first: {results[0]}")
    sides, greys, deep_files, scans = zip(*headers, strict=True)
    banded = max(filter(None, scans), key=lambda scan: (scan.pages, scan.bands), default=None)
    return ImageShapes(list(sides), all(greys), list(filter(None, deep_files)), banded)


def _decode_all(files: list[str], source: Source, pixels_file: IO[bytes], progress: ProgressCallback) -> Index:
    """Writes the pixels of every readable file to `pixels_file`, and returns the cache entry's index."""
    shapes, resize = read_shapes(files, progress), source.resize
    size = source.image_size or shapes.natural_size(resize, _largest_size(source))
    bands, warnings = source.bands, [] if source.bands else shapes.warnings_about_bands()
    channels = source.channels or len(bands or ()) or (1 if shapes.is_grey else 3)
    keeps_uncropped = _needs_uncropped(source) and any(shorter < longer for shorter, longer in shapes.sizes)
    versions = [resize, "squash"] if keeps_uncropped else [resize]
    require_room((len(versions) * len(shapes.sizes), size, size, channels))
    levels, deep = None if source.levels == "full" else source.levels, shapes.deep_files
    if source.levels is None and deep:
        ranges = progress(read_in_parallel(partial(range_of, bands=bands), deep), len(deep), "Measuring levels")
        levels = common_levels(each for each in ranges if isinstance(each, tuple))

    on_black: list[str] = []

    def decode(file: str) -> tuple[str, float, list[bytes], Pixels]:
        with opened(file) as encoded:
            image = upright(encoded, size, channels, levels, bands)
            if image.info.get(ON_BLACK):
                on_black.append(file)
            squares = [to_square(image, size, version).tobytes() for version in versions]
            return digest(Path(file).read_bytes()), image.width / image.height, squares, thumbnail(image)

    file_digests: list[str] = []
    unreadable, aspect_ratios, keys = [], [], PixelKeys()
    for position, decoded in enumerate(progress(read_in_parallel(decode, files), len(files), "Decoding images")):
        if isinstance(decoded, UnreadableImageError):
            unreadable.append((position, str(decoded)))
        else:
            file_digest, aspect_ratio, squares, small = decoded
            keys.add(squares[0], small)
            file_digests.append(file_digest)
            aspect_ratios += [round(aspect_ratio, 3)] * keeps_uncropped
            pixels_file.writelines(squares)
    if on_black:
        warnings.append(f"{len(on_black):,} image(s) are white on a transparent ground, so they are put on black.")
    return {
        "shape": [len(file_digests), size, size, channels],
        "versions": len(versions),
        "digest": digest(file_digests),
        "unreadable": unreadable,
        "levels": levels,
        "warnings": warnings,
        "pixel_hashes": keys.hashes,
        "signatures": base64.b64encode(keys.signatures().tobytes()).decode(),
        "aspect_ratios": aspect_ratios,
        "natural_size": shapes.natural_size(resize, MAX_PIXELS),
    }


def _largest_size(source: Source) -> int:
    return source.image_size or max(_LARGEST_DEFAULT_SIZE, source.largest_trial_size)


def _needs_uncropped(source: Source) -> bool:
    return source.keep_uncropped and source.resize == "crop"


def _lost_detail_warnings(index: Index, source: Source) -> Iterator[str]:
    if source.image_size and source.image_size < min(source.largest_trial_size, index["natural_size"]):
        yield (
            f"Images are decoded at data.image_size ({source.image_size} px), so a trial at "
            f"{source.largest_trial_size} px sees no more detail than that. Raise data.image_size, or remove it."
        )


def _header(file: str) -> tuple[tuple[int, int], bool, str | None, Scan | None]:
    """An image's shorter and longer side, whether it is grey, its file if it is deep, and itself if it is `banded`."""
    with opened(file) as image:
        banded = None
        if isinstance(image, Scan) and (image.pages > 1 or image.bands not in (1, 3)):
            banded = replace(image, read=lambda: np.empty(0))  # So that it holds none of the file.
        return (min(image.size), max(image.size)), is_grey(image), file if is_deep(image) else None, banded


def similar_class_warnings(classes: list[str]) -> Iterator[str]:
    """Warns of class names that are probably two spellings of one class."""
    first: dict[str, str] = {}
    for name in classes:
        if (other := first.setdefault(spelling_key(name), name)) != name:
            yield f"'{other}' and '{name}' count as two classes. If they are one, say so in data.class_names."
