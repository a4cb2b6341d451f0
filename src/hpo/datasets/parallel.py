"""Reads many image files on all cores, and goes on past those that are unreadable."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from hpo.datasets.decoding import UnreadableImageError
from hpo.host.cores import usable_cores

T = TypeVar("T")
File = TypeVar("File", bound=str | bytes)
_FILES_IN_FLIGHT = 256
_SMALL_FILE_BYTES = 8_000
"""Reading such a file is mostly Python's work, and threads that contend for the GIL make it slower."""


def read_in_parallel(read: Callable[[File], T], files: Sequence[File]) -> Iterator[T | UnreadableImageError]:
    """Yields `read(file)` for each file in order, or the error for a file that is unreadable."""

    def attempt(file: File) -> T | UnreadableImageError:
        try:
            return read(file)
        except UnreadableImageError as error:
            return error

    paths = [file for file in files[:: 1 + len(files) // _FILES_IN_FLIGHT] if isinstance(file, str)]
    sampled = filter(None, map(size_and_times, paths))
    if all(size < _SMALL_FILE_BYTES for size, *_ in sampled):
        yield from map(attempt, files)
        return
    # Pillow decodes without holding the GIL, so threads use every core.
    with ThreadPoolExecutor(min(16, usable_cores())) as pool:
        for start in range(0, len(files), _FILES_IN_FLIGHT):
            yield from pool.map(attempt, files[start : start + _FILES_IN_FLIGHT])


def size_and_times(file: str) -> tuple[int, int, int] | None:
    """The file metadata whose change invalidates the cache, or None if the file cannot be reached."""
    try:
        status = Path(file).stat()
    except (OSError, ValueError):
        return None
    # ctime also changes when a file is replaced by a copy with the same mtime, or its permissions are fixed.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
