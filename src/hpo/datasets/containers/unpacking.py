"""Unpacks a file with images inside into the cache, once for each content.

`unpacked/content/DIGEST` holds the files. A source reads them through a link, `unpacked/places/PLACE/ITS/OWN/PATH`,
which stays the same whatever happens to the source, and from which `user_path` gives its path back. `PLACE.json`
saves hashing the source again while its size and times are unchanged.
"""

import hashlib
import json
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.datasets.allowance import Allowance
from hpo.datasets.cache import cache_folder
from hpo.datasets.containers.archives import extract, is_archive
from hpo.datasets.containers.packed_files import has_images_inside, records_in
from hpo.datasets.containers.records import write_records
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.manifest import user_path
from hpo.datasets.parallel import size_and_times
from hpo.datasets.readers.listing import suffix_of
from hpo.datasets.readers.names import split_in
from hpo.storage.files import write_atomically

_FAULTS = (
    *(OSError, ValueError, EOFError, RuntimeError, KeyError, IndexError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
)


def is_container(path: Path) -> bool:
    return is_archive(path) or has_images_inside(path)


def unpacked(path: Path) -> Path:
    """A folder with the images of an archive, of another file that holds some, or of a folder of only such files.

    Any other path is returned as it is.
    """
    files = _packed_files_in(path) if path.is_dir() else [path] * (path.is_file() and is_container(path))
    if not files:
        return path
    named = Path(os.path.normpath(user_path(path.absolute())))
    named = named.parent.resolve() / named.name  # A link keeps its own name.
    place = cache_folder() / "unpacked" / "places" / digest(str(named), path.is_dir())
    link, note = place / named.relative_to(named.anchor), place.with_suffix(".json")
    stamp = digest([(str(file.relative_to(path)), size_and_times(str(file))) for file in files])
    try:
        if not (_read_note(note).get("stamp") == stamp and link.exists()):
            content = digest([(str(file.relative_to(path)), file.suffix, _hash_of(file)) for file in files])
            link.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(place.parent / "lock"):
                write_atomically(note, json.dumps({"content": content}).encode())
                _link(link, _content_folder(path, files, content, place.parent))
                write_atomically(note, json.dumps({"content": content, "stamp": stamp}).encode())
    except InputError:
        raise
    except _FAULTS as error:
        raise InputError(f"{path} cannot be unpacked: {getattr(error, 'strerror', None) or error}.") from None
    return unpacked(link) if is_archive(path) and path.is_file() else link


def _read_note(note: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(note.read_bytes()))
    return {}


def _hash_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _content_folder(path: Path, files: Sequence[Path], content: str, places: Path) -> Path:
    """Unpacks the files unless that has been done, after deleting what no source holds any more."""
    folder, partial = places.parent / "content" / content, places.parent / "partial"
    in_use = {_read_note(note).get("content") for note in places.glob("*.json")}
    shutil.rmtree(partial, ignore_errors=True)
    folder.parent.mkdir(exist_ok=True)
    for other in list(folder.parent.iterdir()):
        if other.name not in in_use:
            shutil.rmtree(other.rename(partial))  # So that a kill leaves no half of it under its name.
    if not folder.exists():
        try:
            partial.mkdir()
            _unpack(path, files, partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _link(link: Path, folder: Path) -> None:
    """The link is relative, so that the cache may be moved. One that is right stays, since a sweep may be using it."""
    if link.resolve() != folder.resolve():
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(folder, link.parent))


def _unpack(path: Path, files: Sequence[Path], folder: Path) -> None:
    if is_archive(path) and path.is_file():
        extract(path, folder)
        return
    # A file on its own is all for training, whatever its name.
    splits = [split_in(file.stem) or split_in(str(file.parent.relative_to(path))) for file in files if file != path]
    splits = [split or "train" for split in splits] if len(set(splits)) > 1 else [None] * len(files)
    pairs = zip(files, splits, strict=True)
    write_records((each for f, split in pairs for each in records_in(f, split, Allowance(f, folder))), folder)


def _packed_files_in(folder: Path) -> list[Path]:
    """Empty if the folder has any image file of its own, which ends the search at once."""
    others = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if any(suffix_of(name) in SUFFIXES for name in names) and parent != str(folder):
            return []
        if sum(suffix_of(name) in SUFFIXES for name in names) > 1:  # One at the top may be a picture for a README.
            return []
        others += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return list(filter(has_images_inside, others))
