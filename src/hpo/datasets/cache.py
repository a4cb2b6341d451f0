"""An on-disk cache of decoded images, shared by all trials and sweeps.

Each entry is a folder, pixels/SOURCE/VERSION, that holds the raw uint8 array and a JSON index with a checksum of
both. A process holds a shared `flock` on the array's file while using it, which keeps others from deleting the entry.
"""

import errno
import fcntl
import json
import math
import os
import shutil
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from platformdirs import user_cache_path

from hpo.core.errors import InputError
from hpo.core.formatting import count
from hpo.datasets.arrays import PixelFile
from hpo.storage.files import write_atomically

Index = dict[str, Any]
"""JSON metadata stored with a cached array. It holds at least the array's `shape`."""
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def cache_folder() -> Path:
    return Path(os.environ.get("HPO_CACHE") or user_cache_path("hpo")).absolute()


def cached_pixels(source: str, version: str, decode: Callable[[IO[bytes]], Index]) -> tuple[PixelFile, Index]:
    """Returns the cached array and index for this `version` of `source`, and deletes its unused other versions.

    On a cache miss, `decode` is called to write the pixels to an open file and return their index.
    """
    source_folder = cache_folder() / "pixels" / source
    pixels_file, index_file = source_folder / version / "pixels.u8", source_folder / version / "index.json"
    try:
        source_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(source_folder / "lock"):
            _drop_unused(source_folder, keep=version)
            pixels, index = _read_entry(pixels_file, index_file) or _write_entry(pixels_file, index_file, decode)
            lock_descriptor = os.open(pixels_file, os.O_RDONLY)
            fcntl.flock(lock_descriptor, fcntl.LOCK_SH)
    except OSError as error:
        need = "on a file system with file locks" if error.errno in _NO_LOCKS else "with room"
        raise InputError(
            f"The decoded images cannot be written to {source_folder}: {error.strerror}. "
            f"Set HPO_CACHE to a folder {need}."
        ) from None
    weakref.finalize(pixels, os.close, lock_descriptor)
    return pixels, index


def require_room(shape: tuple[int, ...]) -> None:
    """Refuses to start on an array of this shape that the cache's disk cannot hold."""
    needed, free = math.prod(shape), shutil.disk_usage(cache_folder()).free
    if needed > free:
        raise InputError(
            f"Decoded at {shape[1]} px, the images need {count(needed)}B, and the disk of {cache_folder()} has "
            f"{count(free)}B free. Lower data.image_size, or set HPO_CACHE to a folder with room."
        )


def _read_entry(pixels_file: Path, index_file: Path) -> tuple[PixelFile, Index] | None:
    """A cache entry, or None if the entry is missing or damaged."""
    try:
        index = json.loads(index_file.read_bytes())
        if index.pop("checksum", None) != _checksum(pixels_file, index):
            return None
    except (FileNotFoundError, ValueError):
        return None
    return PixelFile(pixels_file, tuple(index["shape"]), index.get("versions", 1)), index


def _checksum(pixels_file: Path, index: Index) -> int:
    checksum = zlib.crc32(json.dumps(index).encode())
    with pixels_file.open("rb") as file:
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _write_entry(pixels_file: Path, index_file: Path, decode: Callable[[IO[bytes]], Index]) -> tuple[PixelFile, Index]:
    pixels_file.parent.mkdir(exist_ok=True)
    try:
        with pixels_file.open("wb") as file:
            index = decode(file)
            file.flush()
            os.fsync(file.fileno())
        write_atomically(index_file, json.dumps({**index, "checksum": _checksum(pixels_file, index)}).encode())
    except BaseException:
        shutil.rmtree(pixels_file.parent)
        raise
    return PixelFile(pixels_file, tuple(index["shape"]), index.get("versions", 1)), index


def _drop_unused(source_folder: Path, keep: str) -> None:
    for pixels_file in source_folder.glob("*/pixels.u8"):
        if pixels_file.parent.name != keep:
            with pixels_file.open("r+b") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
            shutil.rmtree(pixels_file.parent)
