"""Extracts zip and tar archives."""

import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from hpo.core.errors import InputError
from hpo.datasets.allowance import Allowance

_UTF_8_FLAG, _UNICODE_PATH_FIELD = 0x800, 0x7075
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *_TAR_SUFFIXES))


def extract(file: Path, folder: Path) -> None:
    """Writes plain files only, and only inside `folder`. A link to another member becomes a copy of that."""
    members = _zip_members if file.suffix.lower() == ".zip" else _tar_members
    for name, content in members(file, Allowance(file, folder)):
        parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
        if ".." in parts:
            raise InputError(f"{file} has a member outside its own folder, {name}. Pack it again without that.")
        target = folder.joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, target.open("wb") as written:
            shutil.copyfileobj(content, written)


def _zip_members(file: Path, allowance: Allowance) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(file) as archive:
        named = [(_name_of(member), member) for member in archive.infolist()]
        files = [(name, member) for name, member in named if not name.endswith(("/", "\\"))]
        for _, member in files:
            allowance.take(member.file_size)  # `zipfile` never reads more than this.
        for name, member in files:
            yield name, archive.open(member)


def _name_of(member: zipfile.ZipInfo) -> str:
    """Windows programs write a name in the local code page, and again in UTF-8 in a Unicode Path field.

    macOS and Info-ZIP write it in UTF-8, without the flag that says so.
    """
    if member.flag_bits & _UTF_8_FLAG:
        return member.filename
    name, extra = member.orig_filename.encode("cp437"), member.extra
    field_start = struct.pack("<BI", 1, zlib.crc32(name))  # With another checksum, the member was renamed since.
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<2H", extra)
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH_FIELD and field.startswith(field_start):
            name = field.removeprefix(field_start) or name
    try:
        return name.decode()
    except UnicodeError:
        return member.filename


def _tar_members(file: Path, allowance: Allowance) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(file) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)
            except (KeyError, RecursionError):  # A link to something outside the archive, or to itself.
                continue
            if content is not None:
                allowance.take(content.raw.size)  # type: ignore[attr-defined]  # A link's own size is 0.
                yield member.name, content
