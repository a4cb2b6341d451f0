"""Writes an export into its folder, so that a failure leaves that folder as it was."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from hpo.core.errors import InputError
from hpo.storage.files import files_in, paths_in

_STAGING_PREFIX = ".export-"


def is_vacant(destination: Path) -> bool:
    """Whether `destination` is new or empty, but for a disk's `lost+found` and the remains of a killed export."""
    names = (path.name for path in destination.glob("*"))
    return not destination.is_file() and all(name == "lost+found" or name.startswith(_STAGING_PREFIX) for name in names)


def write_export(destination: Path, write: Callable[[Path], None], stale: Iterable[str] = ()) -> list[Path]:
    """Puts all of an export's files into `destination`, or none. Returns their relative paths, and their folders'.

    Args:
        destination: Files in it are replaced by new ones of the same name, and others stay.
        write: Writes the export into the empty folder that it is given.
        stale: The names of files that are removed from `destination`, even if `write` makes no such file.
    """
    try:
        with ExitStack() as undo:
            if not destination.is_dir():
                destination.mkdir(parents=True)
                undo.callback(_remove_if_empty, destination)
            # Inside the destination, which may be a mount point: a rename cannot cross from one disk to another.
            staging = Path(tempfile.mkdtemp(dir=destination, prefix=_STAGING_PREFIX))
            new, earlier = staging / "new", staging / "earlier"
            undo.callback(_remove_if_empty, earlier, staging)  # An earlier file that could not be put back stays here.
            undo.callback(shutil.rmtree, new, ignore_errors=True)
            new.mkdir()
            earlier.mkdir()
            write(new)
            paths, files = paths_in(new), files_in(new)
            for file in files:
                with (new / file).open("rb") as written:
                    os.fsync(written.fileno())  # A full or failing disk may show only here.

            for number, name in enumerate([*map(Path, stale), *files]):
                if (destination / name).is_dir():
                    raise IsADirectoryError(errno.EISDIR, f"its {name} is a folder")
                if os.path.lexists(destination / name):
                    _move(destination / name, earlier / f"{number}-{name.name}", undo)
            for path in paths:
                if (new / path).is_file():
                    _move(new / path, destination / path, undo)
                elif not (destination / path).is_dir():
                    (destination / path).mkdir()
                    undo.callback(_remove_if_empty, destination / path)
            undo.pop_all()
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}. Choose another folder.") from None
    shutil.rmtree(staging, ignore_errors=True)
    return paths


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    source.replace(target)
    undo.callback(target.replace, source)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
