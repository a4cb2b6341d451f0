"""Writing files safely, and checking that they are whole."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from hpo.core.job import FileContent

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: FileContent) -> None:
    """Leaves the file either whole or unchanged, whenever the machine stops."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def paths_in(folder: Path) -> list[Path]:
    """The files and folders below `folder`, as sorted relative paths, so that a folder precedes its content.

    A link counts as what it points to. One that points nowhere, or to a folder on its own path, is left out.
    """

    def walk(current: Path, entered: set[Path]) -> Iterator[Path]:
        for path in current.iterdir():
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in entered:
                yield path
                yield from walk(path, entered | {path.resolve()})

    return sorted(path.relative_to(folder) for path in walk(folder, {folder.resolve()}))


def files_in(folder: Path) -> list[Path]:
    """The files among `paths_in(folder)`."""
    return [path for path in paths_in(folder) if (folder / path).is_file()]


def is_executable(file: Path) -> bool:
    return bool(file.stat().st_mode & stat.S_IXUSR)


def create_file(path: Path, *, executable: bool) -> BinaryIO:
    """Opens a new file for writing. It gets its mode as it is created, since some file systems refuse a `chmod`."""
    return open(path, "wb", opener=partial(os.open, mode=0o777 if executable else 0o666))


def copy_folder(source: Path, destination: Path) -> None:
    """Copies `paths_in(source)` into the folder `destination`, with their execute bits."""
    for path in paths_in(source):
        if (source / path).is_dir():
            (destination / path).mkdir()
            continue
        executable = is_executable(source / path)
        with (source / path).open("rb") as original, create_file(destination / path, executable=executable) as copy:
            shutil.copyfileobj(original, copy)


def sha256_of(path: Path) -> str | None:
    """The SHA-256 of a file, or that of the names and digests of a folder's files. None if there is no such path.

    Modes and empty folders do not count, so that a sweep still verifies after a copy that does not keep them.
    """
    try:
        if path.is_dir():
            listed = [(file.as_posix(), sha256_of(path / file)) for file in files_in(path)]
            return hashlib.sha256(json.dumps(listed).encode()).hexdigest()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def read_header(path: Path) -> dict[str, str] | None:
    """A safetensors file's metadata. None if the file is missing, or is not as long as its header says."""
    try:
        with safe_open(path, framework="numpy") as file:
            header: dict[str, str] = file.metadata() or {}
    except (FileNotFoundError, SafetensorError):
        return None
    return header
