"""`hpo run` on images in place of a sweep file: writes a starter file into the sweep's folder, or finds it there."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

from hpo.config.settings import Data
from hpo.core.errors import InputError, StorageError
from hpo.storage.files import write_atomically
from hpo.storage.folder import LEDGER, STARTER, StrPath, hold, output_folder
from hpo.sweep.plan import read_sweep
from hpo.sweep.reporter import ProgressReporter


def is_image_path(path: Path) -> bool:
    """Whether `path` names images or a table of them, and not a sweep file."""
    from hpo.datasets.containers.unpacking import is_container
    from hpo.datasets.readers.table_formats import is_table

    return path.is_dir() or is_table(path) or is_container(path)


def sweep_file_for(
    images: Path,
    output: StrPath | None,
    overrides: Sequence[str],
    reporter: ProgressReporter,
    address: str | None = None,
) -> tuple[Path, float]:
    """Returns the sweep file, and the seconds that downloads took, which the time budget is not charged for."""
    from hpo.vision.starter.hardware import measure_hardware
    from hpo.vision.starter.images import has_gained_weights, settings_for_images, starter_for_images

    downloads_began: list[float] = []

    def announce_download(message: str) -> None:
        downloads_began.append(time.monotonic())
        reporter.note(message)

    settings = settings_for_images(images, overrides)
    file = output_folder(output) / settings.name / STARTER
    is_replaced = file.is_file()
    if is_replaced:
        data = data_about(file, images, overrides)
        if not has_gained_weights(file.read_text(encoding="utf-8"), announce_download):
            reporter.note(f"Using {file}")
            return file, 0.0
        # The way of reading the images stays, with any answers and edits. Their size was chosen for other models.
        keys = data.model_dump(exclude_unset=True, exclude={"image_size"})
        keys |= settings.data.model_dump(exclude_unset=True, include={"image_size"}) if settings.data else {}
        keys["path"] = str(file.parent / Path(keys["path"]).expanduser())
        settings = settings.model_copy(update={"data": Data.model_validate(keys)})
    elif (file.parent / LEDGER).exists():
        raise InputError(
            f"{file.parent} holds a sweep that was started from a sweep file. Run that file to continue it, or start "
            "a new sweep with --set name=NEW_NAME."
        )

    reporter.phase("Choosing the search")
    measure = partial(measure_hardware, settings, address, reporter.note)
    text = starter_for_images(settings, reporter.warn, announce_download, measure=measure, is_for_a_run=True)
    downloading = time.monotonic() - downloads_began[0] if downloads_began else 0.0
    if is_replaced:
        moved = _set_aside(file.parent)
        reporter.note(f"Pretrained weights can be had now, so a new sweep starts. The one without them is in {moved}.")
    with hold(file.parent):
        try:
            write_atomically(file, text.encode())
        except OSError as error:
            raise StorageError.at(file, error.strerror) from None
    reporter.note(f"Wrote {file}, which you can edit")
    return file, downloading


def _set_aside(folder: Path) -> Path:
    names = (folder.with_name(f"{folder.name}-offline{f'-{number}' * (number > 1)}") for number in count(1))
    with hold(folder):
        return folder.rename(next(name for name in names if not name.exists()))


def data_about(file: Path, images: Path, overrides: Sequence[str]) -> Data:
    """The `data` of a starter file, which must be about `images`. It may name a table in their folder."""
    document, settings = read_sweep(file, overrides)
    data = settings.data
    if data is not None and data.path is not None:
        named = (document.folder / Path(data.path).expanduser()).resolve()
        if images.resolve() in (named, named.parent if named.is_file() else named):
            return data
    raise InputError(
        f"The sweep '{file.parent.name}' is about {(data and data.path) or 'other data'}. Start a new one for {images} "
        f"with --set name=NEW_NAME or, if the images have moved, correct data.path in {file}."
    )
