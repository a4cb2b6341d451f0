"""Loads the images of a sweep, in the one way that lets its runs, `evaluate` and `audit` share their caches."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.errors import InputError
from hpo.datasets.detection.groups import find_groups_in_paths
from hpo.datasets.detection.misreading import misreading_warnings
from hpo.datasets.image_set import ImageSet, Rows
from hpo.datasets.levels import require_same_levels
from hpo.datasets.loading import load
from hpo.datasets.manifest import Manifest
from hpo.datasets.readers.files import list_images
from hpo.datasets.source import (
    DecodedImages,
    GroupsContradictedError,
    ProgressCallback,
    ShotFinder,
    ShotsUncheckedError,
    Source,
)
from hpo.datasets.split_record import NOT_SEARCHED, SplitRecord
from hpo.datasets.splitting import assign_folds
from hpo.storage.folder import SPLIT
from hpo.storage.ledger import Ledger
from hpo.training.hyperparameters import TRAINING
from hpo.vision.backbone_checks import extreme_values
from hpo.vision.shots import before_split

_GROUPS_UNUSED = (
    "The paths seem to name patients, videos or other groups that have images in several splits. If so, the splits "
    "leak, and the scores are too high. `hpo check` on the sweep file shows the names, and what to set. If they are no "
    "groups, set `groups: []` in `data`."
)


def load_images(
    document: Document,
    settings: Settings,
    progress: ProgressCallback,
    warn: Callable[[str], None],
    earlier: Ledger | None = None,
    *,
    note: Callable[[str], None] = lambda message: None,
    is_split: bool = True,
) -> ImageSet:
    """The images of a sweep file.

    Args:
        earlier: The ledger of the sweep that is continued, if that has scores.
        note: Is told of a download.
        is_split: With False, every image counts as a training image, so no class can be too small to split.
    """
    assert settings.data is not None
    source = replace(
        Source.of(settings.data, document.folder),
        largest_trial_size=max(extreme_values(document, settings, TRAINING["image_size"]), default=0),
        keep_uncropped=any(scale < 1 for scale in extreme_values(document, settings, TRAINING["crop_scale"])),
        train_on_all=settings.refit is not None or not is_split,
        known_classes=earlier.sweep.task.details["classes"] if earlier and earlier.sweep.settings.data else (),
    )
    began_with = earlier.sweep.task.details if earlier else None
    with document.blame("data", "path" if source.path else "root" if source.root else "dataset"):
        manifest, pattern, doubts = None, None, list[str]()
        if path := source.path:
            manifest = list_images(path, source)
            for warning in misreading_warnings(source, manifest):
                warn(warning)
            if not settings.refit:
                pattern, doubts = _groups_in_paths(document, manifest, began_with, warn)
        search = None if settings.refit else _shot_finder(settings, began_with, progress, note)
        read = partial(load, progress=progress, earlier=_split_record(earlier), find_shots=search)
        images = None
        if pattern:
            try:
                images = read(replace(source, groups=[pattern], groups_are_guessed=not earlier))
                warn(f"The paths name groups, as in {pattern}, so each is kept to one split. `groups: []` stops that.")
            except GroupsContradictedError:
                pattern = ""
        images = images or read(source, manifest=manifest)
        if earlier and source.levels is None:
            require_same_levels(earlier.sweep.task.description, images.describe())
    if settings.folds and is_split:
        with document.blame("data", "folds"):
            images = replace(images, folds=assign_folds(images, settings.folds, source.seed))
    score_warnings = () if source.train_on_all else (*images.score_warnings, *doubts)
    return replace(images, score_warnings=score_warnings, group_pattern=pattern)


def _groups_in_paths(
    document: Document, manifest: Manifest, began_with: Mapping[str, Any] | None, warn: Callable[[str], None]
) -> tuple[str | None, list[str]]:
    """The pattern of the groups that the paths name and the sweep file does not, and warnings about the scores.

    `began_with` are the details of the sweep that is continued, which keeps the groups that it had.
    """
    if "groups" in document.data["data"] or any(entry.group for entry in manifest.entries):
        return None, []
    if began_with and began_with.get("group_pattern") is not None:
        return began_with["group_pattern"], []
    found = find_groups_in_paths(manifest.entries)
    if found is None:
        return None, []
    if found.doubtful_names or began_with:
        warn(found.advice())
        return None, [_GROUPS_UNUSED]
    return found.pattern, []


def _shot_finder(
    settings: Settings, began_with: Mapping[str, Any] | None, progress: ProgressCallback, note: Callable[[str], None]
) -> ShotFinder:
    """A sweep that continues needs it only if its record is lost. It then searches if, and only if, it did at first."""

    def find(decoded: DecodedImages, pixels_digest: str) -> Rows:
        if began_with and (reason := began_with.get("shots_unchecked", NOT_SEARCHED)):
            raise ShotsUncheckedError(reason)
        budget = math.inf if began_with else settings.budget.time
        return before_split.find_shots(decoded, pixels_digest, budget_seconds=budget, progress=progress, note=note)

    return find


def stored_document(ledger: Ledger) -> Document:
    """The sweep file of a sweep's latest run, as its ledger has it."""
    folder = Path(ledger.sweep.task.details.get("sweep_file_folder", Path.cwd()))
    content = ledger.sweep.settings.resolved()
    if ledger.sweep.task.details.get("group_pattern"):
        del content["data"]["groups"]  # The file left that key out. An empty list would say that there are none.
    return Document(content, f"The sweep {ledger.folder.name}", folder)


def _split_record(earlier: Ledger | None) -> SplitRecord | None:
    """None if the sweep has none, or a damaged one, which this run then replaces."""
    try:
        return SplitRecord.read(earlier.folder / SPLIT) if earlier else None
    except InputError:
        return None
