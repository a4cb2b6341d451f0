"""Reads the user's own images, from a folder or a CSV file, and decodes them into the cache on first use."""

import os
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

from PIL import Image

from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.vision.data.cache import Index, cached_pixels
from hpo.vision.data.decoding import UnreadableImageError, is_grey, opened, to_pixels
from hpo.vision.data.folders import list_folder
from hpo.vision.data.manifest import Manifest, annotate, clean
from hpo.vision.data.source import DecodedImages, ProgressCallback, Source
from hpo.vision.data.splitting import complete_splits
from hpo.vision.data.tables import list_table

T = TypeVar("T")
_SMALLEST_SIZE, _LARGEST_DEFAULT_SIZE = 4, 224
_FILES_IN_FLIGHT = 256


def list_images(path: Path, source: Source) -> Manifest:
    """Lists the images of a folder or CSV file, sorted by path."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a folder of class folders, or a CSV file.")
    manifest = list_folder(path) if path.is_dir() else list_table(path, source.columns)
    # Sorted, so that the splits depend neither on the order of CSV rows nor on the file system's order.
    manifest.entries.sort(key=lambda entry: clean(entry.path))
    return manifest


def read_own_images(path: Path, source: Source, progress: ProgressCallback) -> DecodedImages:
    """Decodes the images at `path`, unless they are cached. Unreadable files are left out with a warning."""
    manifest = list_images(path, source)
    files = manifest.files()
    # The result is unused: this raises for labels that cannot be split, before the slow decoding starts.
    complete_splits(annotate(path, manifest.entries), source)
    pixels, index = cached_pixels(
        digest(str(path.resolve()), source.image_size, source.channels),
        digest(files, list(map(_size_and_times, files))),
        lambda pixels_file: _decode_all(files, source, pixels_file, progress),
    )
    unreadable = dict(index["unreadable"])
    entries = [entry for position, entry in enumerate(manifest.entries) if position not in unreadable]
    annotations = annotate(path, entries)
    return DecodedImages(
        pixels,
        annotations,
        index["digest"],
        warnings=[
            *manifest.warnings,
            *(f"{reason} It is left out." for reason in unreadable.values()),
            *_similar_class_warnings(annotations.classes),
        ],
        duplicates=[{row: entries[row].path for row in rows} for rows in index["twins"]],
    )


def natural_shape(files: Sequence[str], progress: ProgressCallback) -> tuple[int, int]:
    """The default (image size, channels) for `files`, read from their headers.

    The size is about the median shorter side, at most 224. There is one channel only if every image is grey.
    """
    results = list(progress(_in_parallel(_header, files), len(files), "Reading headers"))
    headers = [header for header in results if not isinstance(header, UnreadableImageError)]
    if not headers:
        raise InputError(
            f"None of the {len(files)} images can be read. The first: {results[0]} "
            "A CSV's paths start from its own folder."
        )
    sides = [side for side, _ in headers]
    size = statistics.median_low(sides)
    if len(set(sides)) > 1:
        size = max(16, size // 16 * 16)  # So that the usual patch sizes divide the size.
    return min(max(size, _SMALLEST_SIZE), _LARGEST_DEFAULT_SIZE), 1 if all(grey for _, grey in headers) else 3


def _decode_all(files: list[str], source: Source, pixels_file: IO[bytes], progress: ProgressCallback) -> Index:
    """Writes the pixels of every readable file to `pixels_file`, and returns the cache entry's index."""
    natural_size, natural_channels = natural_shape(files, progress)
    size, channels = source.image_size or natural_size, source.channels or natural_channels

    def decode(file: str) -> tuple[str, bytes]:
        with opened(file) as image:
            return digest(Path(file).read_bytes()), to_pixels(image, size, channels).tobytes()

    file_digests: list[str] = []
    unreadable = []
    rows_by_pixel_digest: dict[str, list[int]] = defaultdict(list)
    for position, decoded in enumerate(progress(_in_parallel(decode, files), len(files), "Decoding images")):
        if isinstance(decoded, UnreadableImageError):
            unreadable.append((position, str(decoded)))
        else:
            file_digest, pixels = decoded
            rows_by_pixel_digest[digest(pixels)].append(len(file_digests))
            file_digests.append(file_digest)
            pixels_file.write(pixels)
    return {
        "shape": [len(file_digests), size, size, channels],
        "digest": digest(file_digests),
        "unreadable": unreadable,
        # Groups of identical images. Existing caches store them under this key.
        "twins": [rows for rows in rows_by_pixel_digest.values() if len(rows) > 1],
    }


def _header(file: str) -> tuple[int, bool]:
    """An image's shorter side, and whether the image is grey."""
    with opened(file) as image:
        return min(image.size), is_grey(image)


def _in_parallel(read: Callable[[str], T], files: Sequence[str]) -> Iterator[T | UnreadableImageError]:
    """Yields `read(file)` for each file in order, or the error for a file that is unreadable."""

    def attempt(file: str) -> T | UnreadableImageError:
        try:
            return read(file)
        except UnreadableImageError as error:
            return error

    Image.init()
    # Pillow decodes without holding the GIL, so threads use every core.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(files), _FILES_IN_FLIGHT):
            yield from pool.map(attempt, files[start : start + _FILES_IN_FLIGHT])


def _size_and_times(file: str) -> tuple[int, int, int] | None:
    """The file metadata whose change invalidates the cache, or None if the file cannot be reached."""
    try:
        status = Path(file).stat()
    except (OSError, ValueError):
        return None
    # ctime also changes when a file is replaced by a copy with the same mtime, or its permissions are fixed.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _similar_class_warnings(classes: list[str]) -> Iterator[str]:
    """Warns of class names that are probably two spellings of one class."""
    first: dict[str, str] = {}
    for name in classes:
        # Ignores letter case, full-width forms, spacing, and the ".0" that spreadsheets give whole numbers.
        key = "".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".0")
        if (other := first.setdefault(key, name)) != name:
            yield f"'{other}' and '{name}' count as two classes. If they are one, spell them alike."
