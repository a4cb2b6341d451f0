"""Unpacks a file with images inside into the cache, once for each version of it."""

import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.datasets.cache import cache_folder
from hpo.datasets.containers.archives import Allowance, extract, is_archive
from hpo.datasets.containers.packed_files import has_images_inside, records_in
from hpo.datasets.containers.records import write_records
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.parallel import size_and_times
from hpo.datasets.readers.listing import suffix_of
from hpo.datasets.readers.names import split_in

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
    home = cache_folder() / "unpacked" / digest(str(path.resolve()))
    version = home / digest([(str(file.relative_to(path)), size_and_times(str(file))) for file in files])
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            if not version.exists():
                for earlier in home.glob("*/"):
                    shutil.rmtree(earlier)
                _unpack(path, files, home / "partial" / path.name)
                (home / "partial").rename(version)
    except InputError:
        raise
    except _FAULTS as error:
        raise InputError(f"{path} cannot be unpacked: {getattr(error, 'strerror', None) or error}.") from None
    (folder,) = version.iterdir()
    return unpacked(folder) if is_archive(path) else folder


def _unpack(path: Path, files: Sequence[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    try:
        if is_archive(path) and path.is_file():
            extract(path, folder)
            return
        # A file on its own is all for training, whatever its name.
        splits = [split_in(file.stem) or split_in(str(file.parent.relative_to(path))) for file in files if file != path]
        splits = [split or "train" for split in splits] if len(set(splits)) > 1 else [None] * len(files)
        pairs = zip(files, splits, strict=True)
        write_records((each for f, split in pairs for each in records_in(f, split, Allowance(f, folder))), folder)
    except BaseException:
        shutil.rmtree(folder.parent)
        raise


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
