"""Decodes the user's images, once, into the cache."""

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
from hpo.vision.data.source import Labelled, ProgressCallback, Source
from hpo.vision.data.splitting import complete_splits
from hpo.vision.data.tables import list_table

T = TypeVar("T")
_SMALLEST_SIZE, _LARGEST_DEFAULT_SIZE = 4, 224
_FILES_IN_FLIGHT = 256


def list_images(path: Path, source: Source) -> Manifest:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a folder of class folders, or a CSV file.")
    manifest = list_folder(path) if path.is_dir() else list_table(path, source.columns)
    # Neither the order of a table's rows nor that of a disk's entries should change the split.
    manifest.entries.sort(key=lambda entry: clean(entry.path))
    return manifest


def read_own_images(path: Path, source: Source, track: ProgressCallback) -> Labelled:
    manifest = list_images(path, source)
    files = manifest.files()
    complete_splits(annotate(path, manifest.entries), source)  # What the names alone rule out is refused at once.
    pixels, index = cached_pixels(
        digest(str(path.resolve()), source.image_size, source.channels),
        digest(files, list(map(_stamp, files))),
        lambda sink: _decode_all(files, source, sink, track),
    )
    unreadable = dict(index["unreadable"])
    entries = [entry for position, entry in enumerate(manifest.entries) if position not in unreadable]
    annotations = annotate(path, entries)
    return Labelled(
        pixels,
        annotations,
        index["digest"],
        warnings=[
            *manifest.warnings,
            *(f"{reason} It is left out." for reason in unreadable.values()),
            *_lookalikes(annotations.classes),
        ],
        duplicates=[{row: entries[row].path for row in rows} for rows in index["twins"]],
    )


def natural_shape(files: Sequence[str], track: ProgressCallback) -> tuple[int, int]:
    """The (image size, channels) that suit these files, from their headers alone."""
    results = list(track(_in_parallel(_header, files), len(files), "Reading headers"))
    headers = [header for header in results if not isinstance(header, UnreadableImageError)]
    if not headers:
        raise InputError(
            f"None of the {len(files)} images can be read. The first: {results[0]} "
            "A CSV's paths start from its own folder."
        )
    sides = [side for side, _ in headers]
    size = statistics.median_low(sides)
    if len(set(sides)) > 1:
        size = max(16, size // 16 * 16)  # So that the usual patch sizes tile it.
    return min(max(size, _SMALLEST_SIZE), _LARGEST_DEFAULT_SIZE), 1 if all(grey for _, grey in headers) else 3


def _decode_all(files: list[str], source: Source, sink: IO[bytes], track: ProgressCallback) -> Index:
    natural_size, natural_channels = natural_shape(files, track)
    size, channels = source.image_size or natural_size, source.channels or natural_channels

    def decode(file: str) -> tuple[str, bytes]:
        with opened(file) as image:
            return digest(Path(file).read_bytes()), to_pixels(image, size, channels).tobytes()

    originals: list[str] = []
    unreadable = []
    rows_by_look: dict[str, list[int]] = defaultdict(list)
    for position, decoded in enumerate(track(_in_parallel(decode, files), len(files), "Decoding images")):
        if isinstance(decoded, UnreadableImageError):
            unreadable.append((position, str(decoded)))
        else:
            original, pixels = decoded
            rows_by_look[digest(pixels)].append(len(originals))
            originals.append(original)
            sink.write(pixels)
    return {
        "shape": [len(originals), size, size, channels],
        "digest": digest(originals),
        "unreadable": unreadable,
        "twins": [rows for rows in rows_by_look.values() if len(rows) > 1],
    }


def _header(file: str) -> tuple[int, bool]:
    with opened(file) as image:
        return min(image.size), is_grey(image)


def _in_parallel(read: Callable[[str], T], files: Sequence[str]) -> Iterator[T | UnreadableImageError]:
    def attempt(file: str) -> T | UnreadableImageError:
        try:
            return read(file)
        except UnreadableImageError as error:
            return error

    Image.init()
    # Pillow decodes outside the interpreter lock, so threads use every core.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(files), _FILES_IN_FLIGHT):
            yield from pool.map(attempt, files[start : start + _FILES_IN_FLIGHT])


def _stamp(file: str) -> tuple[int, int, int] | None:
    try:
        status = Path(file).stat()
    except (OSError, ValueError):
        return None
    # The change time also moves when a copy keeps the modification time, or permissions are mended.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _lookalikes(classes: list[str]) -> Iterator[str]:
    first: dict[str, str] = {}
    for name in classes:
        # Letter case, full-width forms, spacing, and the ".0" that spreadsheets give whole numbers.
        look = "".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".0")
        if (other := first.setdefault(look, name)) != name:
            yield f"'{other}' and '{name}' count as two classes. If they are one, spell them alike."
