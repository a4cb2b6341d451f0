"""Tells which of some labelled images a model has seen. The answer for one image never depends on the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hpo.core.errors import InputError
from hpo.datasets.detection.groups import named_patterns
from hpo.datasets.duplicates import Hashes, ImageKeys, hashes_of, sources_in_names
from hpo.datasets.manifest import ManifestEntry
from hpo.datasets.readers.files import groups_in_paths
from hpo.datasets.split_record import SplitRecord


def overlap_with(
    record: SplitRecord, entries: Sequence[ManifestEntry], keys: ImageKeys, warn: Callable[[str], None]
) -> dict[str, NDArray[np.bool_]]:
    """For each of the model's splits, a mask of the `entries` that are in it, or are a copy or in a group of it.

    An entry without a group gets the one that its own path names.
    """
    groups = _groups(record, entries) if record.keys.groups.any() else np.zeros(len(entries), np.uint64)
    if record.withholds_groups:
        warn(
            "This model was trained on groups, such as patients or augmented copies, and an export does not name "
            "them. Other images of those groups are therefore scored too, and flatter it. To leave them out, evaluate "
            "the sweep itself."
        )
    elif record.keys.groups.any() and (unknown := np.count_nonzero(groups == 0)):
        warn(
            f"This model was trained on groups, such as patients, and {unknown:,} of these images have none. If they "
            "belong to those groups, they flatter it. Name their groups with --set data.groups=PATTERN_OR_TABLE."
        )
    sources = hashes_of(sources_in_names([entry])[0] for entry in entries)
    return record.overlap(replace(keys, groups=groups, sources=sources))


def _groups(record: SplitRecord, entries: Sequence[ManifestEntry]) -> Hashes:
    """Where a path can be read in several ways, the one that gives a group of the sweep counts."""
    known, found = set(record.keys.groups.tolist()), []
    for entry in entries:
        patterns = [] if entry.group else [*record.group_patterns, *named_patterns(entry.path)]
        names = [entry.group, *(groups_in_paths(pattern, [entry]).get(entry.path) for pattern in patterns)]
        readings = [each for each in hashes_of(names).tolist() if each]
        of_the_sweep = [each for each in readings if each in known]
        found.append((of_the_sweep or readings or [0])[0])
    return np.array(found, np.uint64)


def images_to_score(
    overlap: dict[str, NDArray[np.bool_]], warn: Callable[[str], None], *, keep_seen: bool, has_seen_val: bool
) -> NDArray[np.bool_]:
    """A mask that is False for the images that the model was trained on, their copies and their groups.

    With `keep_seen` it is True for those too, and a warning counts them. `has_seen_val` says that the validation split
    was trained on as well.
    """
    is_seen = overlap["train"] | (overlap["val"] & has_seen_val)
    seen = (
        f"{is_seen.sum():,} of the {len(is_seen):,} images are among those that the model was trained on, are copies "
        "of them, or share a group with them."
    )
    if is_seen.any() and keep_seen:
        warn(f"{seen} The scores are therefore too high.")
        return np.ones_like(is_seen)
    if is_seen.all():
        raise InputError(f"{seen} Give new images or, to score these all the same, add --set data.duplicates=keep.")
    if is_seen.any():
        warn(f"{seen} They are left out of the scores.")
    if validated := np.count_nonzero(overlap["val"] & ~overlap["test"] & ~is_seen):
        warn(f"{validated:,} of the scored images were in the validation split that chose this model, and flatter it.")
    return ~is_seen
