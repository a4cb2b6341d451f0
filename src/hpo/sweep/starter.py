"""`hpo run` on images in place of a sweep file: writes a starter file into the sweep's folder, or finds it there."""

import time
from collections.abc import Sequence
from pathlib import Path

from hpo.config.settings import Data
from hpo.core.errors import InputError, StorageError
from hpo.core.files import write_atomically
from hpo.storage.folder import LEDGER, STARTER, StrPath, hold, output_folder
from hpo.sweep.plan import read_sweep
from hpo.sweep.reporter import ProgressReporter


def is_image_path(path: Path) -> bool:
    """Whether `path` names images or a table of them, and not a sweep file."""
    from hpo.vision.data.table_formats import is_table

    return path.is_dir() or is_table(path)


def sweep_file_for(
    images: Path, output: StrPath | None, overrides: Sequence[str], reporter: ProgressReporter
) -> tuple[Path, float]:
    """Returns the sweep file, and the seconds that downloads took, which the time budget is not charged for."""
    from hpo.vision.starter.images import settings_for_images, starter_for_images

    settings = settings_for_images(images, overrides)
    file = output_folder(output) / settings.name / STARTER
    if file.is_file():
        _require_same_images(file, images)
        reporter.note(f"Using {file}")
        return file, 0.0
    if (file.parent / LEDGER).exists():
        raise InputError(
            f"{file.parent} holds a sweep that was started from a sweep file. Run that file to continue it, or start "
            "a new sweep with --set name=NEW_NAME."
        )

    downloads_began: list[float] = []

    def announce_download(message: str) -> None:
        downloads_began.append(time.monotonic())
        reporter.note(message)

    reporter.phase("Choosing the search")
    text = starter_for_images(settings, reporter.warn, announce_download, is_for_a_run=True)
    downloading = time.monotonic() - downloads_began[0] if downloads_began else 0.0
    with hold(file.parent):
        try:
            write_atomically(file, text.encode())
        except OSError as error:
            raise StorageError.at(file, error.strerror) from None
    reporter.note(f"Wrote {file}, which you can edit")
    return file, downloading


def names_images(data: Data | None, folder: Path, images: Path) -> bool:
    """Whether `data`, in a sweep file in `folder`, is about `images`. A starter may name a table in their folder."""
    if data is None or data.path is None:
        return False
    named = (folder / Path(data.path).expanduser()).resolve()
    return images.resolve() in (named, named.parent if named.is_file() else named)


def _require_same_images(file: Path, images: Path) -> None:
    document, settings = read_sweep(file, ())
    if not names_images(settings.data, document.folder, images):
        named = settings.data and settings.data.path
        raise InputError(
            f"The sweep '{file.parent.name}' is about {named or 'other data'}. Start a new one for {images} with "
            f"--set name=NEW_NAME or, if the images have moved, correct data.path in {file}."
        )
