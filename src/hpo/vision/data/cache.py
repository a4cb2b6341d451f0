"""Decoded pixels on disk, made once and shared by every trial and sweep."""

import fcntl
import json
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from platformdirs import user_cache_path

from hpo.core.errors import InputError
from hpo.core.files import write_atomically
from hpo.vision.data.image_set import MappedPixels

Index = dict[str, Any]
"""What a decoder has to remember beside the pixels, as JSON. It holds at least their `shape`."""


def cache_folder() -> Path:
    return Path(os.environ.get("HPO_CACHE") or user_cache_path("hpo")).absolute()


def cached_pixels(source: str, version: str, decode: Callable[[IO[bytes]], Index]) -> tuple[MappedPixels, Index]:
    """Calls `decode` unless this `version` of `source` is cached, and drops versions no longer in use."""
    home = cache_folder() / "pixels" / source
    pixels_file, index_file = home / version / "pixels.u8", home / version / "index.json"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            _drop_unused(home, keep=version)
            pixels, index = _open(pixels_file, index_file) or _fill(pixels_file, index_file, decode)
            in_use = os.open(pixels_file, os.O_RDONLY)
            fcntl.flock(in_use, fcntl.LOCK_SH)
    except OSError as error:
        raise InputError(
            f"The decoded images cannot be written to {home}: {error.strerror}. Set HPO_CACHE to a folder with room."
        ) from None
    weakref.finalize(pixels, os.close, in_use)
    return pixels, index


def _open(pixels_file: Path, index_file: Path) -> tuple[MappedPixels, Index] | None:
    try:
        index, size = json.loads(index_file.read_bytes()), pixels_file.stat().st_size
    except (FileNotFoundError, ValueError):
        return None
    pixels = MappedPixels(pixels_file, tuple(index["shape"]))
    return (pixels, index) if size == pixels.nbytes else None


def _fill(pixels_file: Path, index_file: Path, decode: Callable[[IO[bytes]], Index]) -> tuple[MappedPixels, Index]:
    pixels_file.parent.mkdir(exist_ok=True)
    try:
        with pixels_file.open("wb") as file:
            index = decode(file)
            file.flush()
            os.fsync(file.fileno())
        write_atomically(index_file, json.dumps(index).encode())
    except BaseException:
        shutil.rmtree(pixels_file.parent)
        raise
    return MappedPixels(pixels_file, tuple(index["shape"])), index


def _drop_unused(home: Path, keep: str) -> None:
    for pixels_file in home.glob("*/pixels.u8"):
        if pixels_file.parent.name != keep:
            with pixels_file.open("r+b") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
            shutil.rmtree(pixels_file.parent)
