"""Loads the images of a sweep, in the one way that lets its runs, `evaluate` and `audit` share their caches."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.errors import InputError
from hpo.datasets.detection.misreading import misreading_warnings, unused_group_warnings
from hpo.datasets.image_set import ImageSet
from hpo.datasets.levels import require_same_levels
from hpo.datasets.loading import load
from hpo.datasets.readers.files import list_images
from hpo.datasets.source import ProgressCallback, Source
from hpo.datasets.split_record import SplitRecord
from hpo.datasets.splitting import assign_folds
from hpo.storage.folder import SPLIT
from hpo.storage.ledger import Ledger
from hpo.training.hyperparameters import TRAINING
from hpo.vision.backbone_checks import extreme_values


def load_images(
    document: Document,
    settings: Settings,
    progress: ProgressCallback,
    warn: Callable[[str], None],
    earlier: Ledger | None = None,
) -> ImageSet:
    """The images of a sweep file. `earlier` is the ledger of the sweep that is continued, if that has scores."""
    assert settings.data is not None
    source = replace(
        Source.of(settings.data, document.folder),
        largest_trial_size=max(extreme_values(document, settings, TRAINING["image_size"]), default=0),
        keep_uncropped=any(scale < 1 for scale in extreme_values(document, settings, TRAINING["crop_scale"])),
        train_on_all=settings.refit is not None,
        known_classes=earlier.sweep.task.details["classes"] if earlier and earlier.sweep.settings.data else (),
    )
    with document.blame("data", "path" if source.path else "root" if source.root else "dataset"):
        manifest = list_images(source.path, source) if source.path else None
        for warning in misreading_warnings(source, manifest) if manifest else ():
            warn(warning)
        images = load(source, progress, manifest, _split_record(earlier))
        if earlier and source.levels is None:
            require_same_levels(earlier.sweep.task.description, images.describe())
    if settings.folds:
        with document.blame("data", "folds"):
            images = replace(images, folds=assign_folds(images, settings.folds, source.seed))
    if manifest and not settings.refit and "groups" not in settings.data.model_fields_set:
        images = replace(images, score_warnings=(*images.score_warnings, *unused_group_warnings(manifest)))
    return images


def stored_document(ledger: Ledger) -> Document:
    """The sweep file of a sweep's latest run, as its ledger has it."""
    folder = Path(ledger.sweep.task.details.get("sweep_file_folder", Path.cwd()))
    return Document(ledger.sweep.settings.resolved(), f"The sweep {ledger.folder.name}", folder)


def _split_record(earlier: Ledger | None) -> SplitRecord | None:
    """None if the sweep has none, or a damaged one, which this run then replaces."""
    try:
        return SplitRecord.read(earlier.folder / SPLIT) if earlier else None
    except InputError:
        return None
