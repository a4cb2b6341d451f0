"""`hpo run` on images in place of a sweep file: writes a starter file into the sweep's folder, or finds it there."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

from hpo.config.settings import Data, Settings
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
    more: Sequence[Path] = (),
) -> tuple[Path, float]:
    """Returns the sweep file, and the seconds that downloads took, which the time budget is not charged for.

    `more` are further paths of images.
    """
    from hpo.vision.starter.hardware import measure_hardware
    from hpo.vision.starter.images import has_gained_weights, settings_for_images, starter_for_images

    downloads_began: list[float] = []

    def announce_download(message: str) -> None:
        downloads_began.append(time.monotonic())
        reporter.note(message)

    settings = _with_name_for_limits(settings_for_images(images, overrides, more), output, overrides, reporter)
    file = output_folder(output) / settings.name / STARTER
    is_replaced = file.is_file()
    if is_replaced:
        data = data_about(file, [images, *more], overrides)
        if not has_gained_weights(file.read_text(encoding="utf-8"), announce_download):
            reporter.note(f"Using {file}")
            return file, 0.0
        # The way of reading the images stays, with any answers and edits. Their size was chosen for other models.
        keys = data.model_dump(exclude_unset=True, exclude={"image_size"})
        keys |= settings.data.model_dump(exclude_unset=True, include={"image_size"}) if settings.data else {}
        first = str(file.parent / Path(str(data.first_path)).expanduser())
        keys["path"] = [first, *data.path[1:]] if isinstance(data.path, list) else first
        limits = read_sweep(file, overrides)[1].limits
        settings = settings.model_copy(update={"data": Data.model_validate(keys), "limits": limits})
    elif (file.parent / LEDGER).exists():
        raise InputError(
            f"{file.parent} holds a sweep that was started from a sweep file. Run that file to continue it, or start "
            "a new sweep with --set name=NEW_NAME."
        )

    reporter.phase("Choosing the search")
    measure = partial(measure_hardware, settings, address, reporter.note)
    text = starter_for_images(
        settings, reporter.warn, announce_download, measure=measure, is_for_a_run=True, note_measurement=reporter.note
    )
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


def _with_name_for_limits(
    settings: Settings, output: StrPath | None, overrides: Sequence[str], reporter: ProgressReporter
) -> Settings:
    """Other limits call for other backbones. So if a starter file was written for others, a sweep beside it is used."""
    file = output_folder(output) / settings.name / STARTER
    if not (settings.limits and file.is_file()) or read_sweep(file, ())[1].limits == settings.limits:
        return settings
    if any(each.partition("=")[0].strip() == "name" for each in overrides):
        raise InputError(f"The sweep '{settings.name}' was planned for other limits. Give this one another name.")
    name = "-".join([settings.name, *settings.limits.model_dump(exclude_none=True).values()])
    reporter.note(f"The sweep '{settings.name}' was planned for other limits, so this one is '{name}'.")
    return settings.model_copy(update={"name": name})


def _set_aside(folder: Path) -> Path:
    names = (folder.with_name(f"{folder.name}-offline{f'-{number}' * (number > 1)}") for number in count(1))
    with hold(folder):
        return folder.rename(next(name for name in names if not name.exists()))


def data_about(file: Path, paths: Sequence[Path], overrides: Sequence[str]) -> Data:
    """The `data` of a starter file, whose paths must begin with these. It may name a table in a path's folder."""
    document, settings = read_sweep(file, overrides)
    data = settings.data
    written = [each.first_path for each in (data, *data.further_sources()) if each.path] if data else []
    named = [(document.folder / Path(str(each)).expanduser()).resolve() for each in written]
    places = ((each, each.parent if each.is_file() else each) for each in named)
    if (
        data
        and len(named) >= len(paths)
        and all(path.resolve() in own for path, own in zip(paths, places, strict=False))
    ):
        return data
    raise InputError(
        f"The sweep '{file.parent.name}' is about {' and '.join(map(str, written)) or 'other data'}. Start a new "
        f"one for {' and '.join(map(str, paths))} with --set name=NEW_NAME or, if the images have moved, correct "
        f"data.path in {file}."
    )
