"""Loads the images of a sweep, in the one way that lets its runs, `evaluate` and `audit` share their caches."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.errors import InputError
from hpo.datasets.arrays import Rows
from hpo.datasets.decoded import DecodedImages, ShotFinder, ShotsUncheckedError
from hpo.datasets.detection.groups import find_groups_in_paths
from hpo.datasets.detection.misreading import misreading_warnings
from hpo.datasets.image_set import ImageSet
from hpo.datasets.inventory import Inventory
from hpo.datasets.levels import require_same_levels
from hpo.datasets.loading import load
from hpo.datasets.manifest import Manifest
from hpo.datasets.opening import open_source
from hpo.datasets.readers.files import groups_in_paths
from hpo.datasets.source import ProgressCallback, Source
from hpo.datasets.sources import list_sources
from hpo.datasets.split_record import NOT_SEARCHED, SplitRecord
from hpo.datasets.splitting import assign_folds
from hpo.storage.folder import SPLIT
from hpo.storage.ledger import Ledger
from hpo.training.hyperparameters import TRAINING
from hpo.vision.backbone_checks import extreme_values
from hpo.vision.shots import before_split

_GROUPS_UNUSED = (
    "The paths seem to name patients, videos or other groups that have images in several splits. If so, the splits "
    "leak, and the scores are too high. A check of the sweep file shows the names, and what to set."
)
_NO_GROUPS = "If they are no groups, set `groups: []` in `data`."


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
        open_source(settings.data, document.folder),
        largest_trial_size=max(extreme_values(document, settings, TRAINING["image_size"]), default=0),
        keep_uncropped=any(scale < 1 for scale in extreme_values(document, settings, TRAINING["crop_scale"])),
        train_on_all=settings.refit is not None or not is_split,
        known_classes=earlier.sweep.task.details["classes"] if earlier and earlier.sweep.settings.data else (),
    )
    began_with = earlier.sweep.task.details if earlier else None
    with document.blame("data", "path" if source.path else "root" if source.root else "dataset"):
        manifest = list_sources(source) if source.path else None
        for warning in misreading_warnings(source, manifest) if manifest else ():
            warn(warning)
        search = None if settings.refit else _shot_finder(settings, began_with, progress, note)
        read = partial(load, progress=progress, earlier=_split_record(earlier), find_shots=search)
        names_groups = "groups" in document.data["data"] or (manifest and any(each.group for each in manifest.entries))
        if manifest is None or names_groups or settings.refit:
            images = read(source, manifest=manifest)
        else:
            images = _with_groups_in_paths(read, source, manifest, began_with, warn)
        if earlier and source.levels is None:
            require_same_levels(earlier.sweep.task.description, images.describe())
    if settings.folds and is_split:
        with document.blame("data", "folds"):
            images = replace(images, folds=assign_folds(images, settings.folds, source.seed))
    return images


def _with_groups_in_paths(
    read: Callable[..., ImageSet],
    source: Source,
    manifest: Manifest,
    began_with: Mapping[str, Any] | None,
    warn: Callable[[str], None],
) -> ImageSet:
    """Loads images for which the sweep file names no groups. Those in the paths are used, or else cast a doubt.

    `began_with` are the details of the sweep that is continued, which keeps the groups that it had.
    """
    if began_with and (pattern := began_with.get("group_pattern")):
        return replace(read(replace(source, groups=[pattern])), group_pattern=pattern)
    found = find_groups_in_paths(manifest.entries)
    if found and not (found.doubtful_names or began_with):
        with suppress(InputError):  # The groups cannot be kept apart. Any other fault is raised again below.
            images = read(replace(source, groups=[found.pattern]))
            if found.is_named or not _groups_show_the_same_scenes(images.inventory, found.pattern):
                warn(f"The paths name groups, as in {found.pattern}, so each is kept to one split. {_NO_GROUPS}")
                return replace(images, group_pattern=found.pattern)
    images = read(source, manifest=manifest)
    if found is None or source.train_on_all:
        return images
    if not found.is_named and _groups_show_the_same_scenes(images.inventory, found.pattern):
        return images
    warn(found.advice())
    return replace(images, score_warnings=(*images.score_warnings, f"{_GROUPS_UNUSED} {_NO_GROUPS}"))


def _groups_show_the_same_scenes(inventory: Inventory | None, pattern: str) -> bool:
    """Whether most images have a shot in another group, as they do if the pattern names exposures or cameras."""
    assert inventory is not None and inventory.manifest is not None
    entries, shots = inventory.manifest.entries, inventory.record.shots.tolist()
    groups, groups_of_scene = groups_in_paths(pattern, entries), defaultdict(set)
    for scene, entry in zip(shots, entries, strict=True):
        groups_of_scene[scene].add(groups.get(entry.path))
    return 2 * sum(len(groups_of_scene[scene]) > 1 for scene in shots) > len(shots)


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
