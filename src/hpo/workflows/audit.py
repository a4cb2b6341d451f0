"""`hpo audit`: looks for suspect images in whatever `run` takes, and writes a page of them."""

import shlex
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpo.config.document import Document
from hpo.config.secrets import redact
from hpo.config.settings import Settings
from hpo.core.errors import DeviceError, InputError, StorageError
from hpo.models.backbones.hub import HubError
from hpo.results.checkpoints import is_sweep
from hpo.storage.files import write_atomically
from hpo.storage.folder import STARTER, StrPath, find_sweep, output_folder
from hpo.storage.ledger import Ledger
from hpo.sweep.plan import read_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.vision.images import load_images, stored_document
from hpo.vision.pictures import with_pictures
from hpo.vision.starter.images import settings_for_images, starter_for_images
from hpo.workflows.starter import data_about, is_image_path

COLUMNS = ("path", "label", "problem", "suggestion", "score", "copy_of")
_PICTURES_OF_EACH_PROBLEM = 96


@dataclass(frozen=True)
class Audit:
    images: int
    suspects: list[dict[str, Any]]
    """Worst first, each with the `COLUMNS`. An image is there once for each of its problems."""
    page: Path


def audit(path: Path, output: StrPath | None, overrides: Sequence[str], reporter: ProgressReporter) -> Audit:
    """Audits a folder or a table of images, or those of a sweep file or a sweep."""
    reporter.phase("Reading the images")
    document, settings = _sweep_file(path, output, overrides, reporter)
    if settings.data is None:
        raise InputError(f"{path} trains your own function, which loads its own data. Name a folder of images.")
    images = load_images(document, settings, reporter.track, reporter.warn, note=reporter.note, is_split=False)
    for warning in images.warnings:
        reporter.warn(warning)
    assert images.inventory is not None
    rows = np.setdiff1d(np.arange(len(images.labels)), images.inventory.listed)
    # Only now, so that bad input is refused without the wait for torch.
    from hpo.vision.audit.features import backbone_features
    from hpo.vision.audit.suspects import find_suspects
    from hpo.vision.report import render_audit

    try:
        features = backbone_features(images, rows, settings, reporter.track, reporter.note)
    except HubError as error:
        features = None
        reporter.warn(
            f"The labels are not checked, only copies and blank images: DINOv2 cannot be had ({error.reason}). Run "
            "this where huggingface.co can be reached, or with HF_HOME at a cache that has it."
        )
    reporter.phase("Looking for suspects")
    suspects, paths = find_suspects(images, rows, features), images.inventory.paths()
    shown = with_pictures(images, suspects, _PICTURES_OF_EACH_PROBLEM)
    shown["images"] = len(rows)
    shown["suspects"] = images.inventory.with_paths(shown["suspects"])
    arguments = [str(path.absolute() if path.exists() else path)]
    arguments += [word for each in overrides for word in ("--set", redact(each))]
    page = output_folder(output) / f"{settings.name}-audit.html"
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        description = f"{images.name}: {len(rows):,} images in {len(images.classes):,} classes"
        text = render_audit(settings.name, description, shown, reporter.warnings, shlex.join(arguments))
        write_atomically(page, text.encode(errors="replace"))
    except OSError as error:
        raise StorageError.at(page, error.strerror) from None
    listed = []
    for each in suspects:
        copy_of = "" if each.copy_of is None else paths[each.copy_of]
        cells = paths[each.row], images.label_of(each.row), each.problem, each.suggestion, round(each.score, 4), copy_of
        listed.append(dict(zip(COLUMNS, cells, strict=True)))
    return Audit(len(rows), listed, page)


def _sweep_file(
    path: Path, output: StrPath | None, overrides: Sequence[str], reporter: ProgressReporter
) -> tuple[Document, Settings]:
    """For images, the starter file that `run` has written or would write, so that both need the same features."""
    if is_sweep(path):
        return read_sweep(stored_document(Ledger(find_sweep(path, output))), overrides)
    if not is_image_path(path):
        return read_sweep(path, overrides)
    settings = settings_for_images(path, overrides)
    written = output_folder(output) / settings.name / STARTER
    with suppress(InputError):
        data_about(written, [path], overrides)
        return read_sweep(written, overrides)
    try:
        text = starter_for_images(settings, reporter.warn, reporter.note, is_for_a_run=True)
    except DeviceError:  # An audit makes do with the CPUs.
        settings = settings_for_images(path, [*overrides, "resources.gpus_per_trial=0"])
        text = starter_for_images(settings, reporter.warn, reporter.note, is_for_a_run=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, STARTER).write_text(text, encoding="utf-8")
        document, settings = read_sweep(Path(folder, STARTER), overrides)
    return Document(document.data, str(path), Path.cwd()), settings
