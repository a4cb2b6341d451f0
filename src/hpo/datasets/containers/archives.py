"""Extracts zip and tar archives."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from hpo.core.errors import InputError
from hpo.core.formatting import count

MOST_BYTES, MOST_FILES = 500 * 10**9, 5_000_000
LARGEST_RATIO, _ANY_RATIO_UP_TO_BYTES = 100, 10**9
"""An archive of images is hardly smaller than they are. One that is a hundredth of that is made to fill disks."""
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *_TAR_SUFFIXES))


class Allowance:
    """Counts what a file unpacks to, and refuses it as soon as that is too much."""

    def __init__(self, file: Path, folder: Path) -> None:
        self._file, self._bytes, self._files = file, 0, 0
        self._most = min(MOST_BYTES, max(_ANY_RATIO_UP_TO_BYTES, LARGEST_RATIO * file.stat().st_size))
        self._folder, self._free = folder, shutil.disk_usage(folder).free

    def take(self, size: int) -> None:
        self._bytes, self._files = self._bytes + size, self._files + 1
        if self._bytes > self._most or self._files > MOST_FILES:
            raise InputError(
                f"{self._file} unpacks to more than {count(self._most)}B or {MOST_FILES:,} files, the limit for a file "
                "of its size. If you trust it, unpack it yourself, and name that folder."
            )
        if self._bytes > self._free:
            raise InputError(
                f"{self._file} unpacks to more than the {count(self._free)}B that are free in {self._folder}. Set "
                "HPO_CACHE to a folder with room."
            )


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
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        for member in members:
            allowance.take(member.file_size)  # `zipfile` never reads more than this.
        for member in members:
            yield _name_of(member), archive.open(member)


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write names in UTF-8 without the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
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
