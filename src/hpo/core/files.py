"""Writing files safely, and checking that they are whole."""

import hashlib
import json
import os
from pathlib import Path
from pickle import PickleBuffer

from safetensors import SafetensorError, safe_open

PARTIAL_SUFFIX = ".partial"
FileContent = bytes | PickleBuffer
"""Ray sends a PickleBuffer without holding the GIL."""


def write_atomically(path: Path, content: FileContent) -> None:
    """Leaves the file either whole or unchanged, whenever the machine stops."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def files_in(folder: Path) -> list[Path]:
    """The files in a folder and its subfolders, as sorted relative paths."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def sha256_of(path: Path) -> str | None:
    """The SHA-256 of a file, or that of the names and digests of a folder's files. None if there is no such path."""
    if path.is_dir():
        listed = [(file.as_posix(), sha256_of(path / file)) for file in files_in(path)]
        return hashlib.sha256(json.dumps(listed).encode()).hexdigest()
    try:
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
