"""`hpo run` on images in place of a sweep file: writes a starter file into the sweep's folder, or finds it there."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from hpo.config.document import document_of
from hpo.config.settings import parse_settings
from hpo.core.errors import InputError, StorageError
from hpo.core.files import write_atomically
from hpo.storage.folder import LEDGER, STARTER, StrPath, hold, output_folder
from hpo.sweep.plan import read_sweep
from hpo.sweep.reporter import ProgressReporter


def is_image_path(path: Path) -> bool:
    """Whether `path` names images or a table of them, and not a sweep file."""
    return path.is_dir() or path.suffix.lower() in (".csv", ".tsv")


def sweep_file_for(
    images: Path, output: StrPath | None, overrides: Sequence[str], reporter: ProgressReporter
) -> tuple[Path, float]:
    """Returns the sweep file, and the seconds that downloads took, which the time budget is not charged for."""
    from hpo.vision.starter.images import DEFAULT_SECONDS, starter_for_images

    images = Path(os.path.abspath(images))  # noqa: PTH100  It removes `..`, and keeps the name of a symbolic link.
    name = (images.name if images.is_dir() else images.stem).lstrip(".") or "sweep"
    document = document_of({"name": name, "data": {"path": images}, "parameters": {}})
    for assignment in overrides:
        document.override(assignment)
    settings = parse_settings(document)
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
    text = starter_for_images(
        images, settings.budget.time or DEFAULT_SECONDS, reporter.warn, announce_download, settings.name
    )
    downloading = time.monotonic() - downloads_began[0] if downloads_began else 0.0
    with hold(file.parent):
        try:
            write_atomically(file, text.encode())
        except OSError as error:
            raise StorageError.at(file, error.strerror) from None
    reporter.note(f"Wrote {file}, which you can edit")
    return file, downloading


def _require_same_images(file: Path, images: Path) -> None:
    document, settings = read_sweep(file, ())
    named = document.folder / Path(settings.data.path).expanduser() if settings.data and settings.data.path else None
    if named is None or named.resolve() != images.resolve():
        raise InputError(
            f"The sweep '{file.parent.name}' is about {named or 'other data'}. Start a new one for {images} with "
            f"--set name=NEW_NAME or, if the images have moved, correct data.path in {file}."
        )
