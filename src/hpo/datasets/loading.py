"""Loads the dataset that a sweep file's `data` section describes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hpo.core.hashing import digest
from hpo.datasets.arrays import SPLITS, Labels, Rows, class_counts, strata_of
from hpo.datasets.builtin import read_builtin
from hpo.datasets.decoded import DecodedImages, ShotFinder, ShotsUncheckedError
from hpo.datasets.duplicates import ImageKeys, connect, dominates_a_class, equal_pairs
from hpo.datasets.image_set import ImageSet
from hpo.datasets.inventory import Inventory
from hpo.datasets.levels import STANDARD_LEVELS
from hpo.datasets.manifest import Manifest
from hpo.datasets.own_images import DECODER_VERSION, read_own_images
from hpo.datasets.readers.files import group_patterns
from hpo.datasets.readers.path_lists import listed_rows
from hpo.datasets.source import ProgressCallback, Source, no_progress
from hpo.datasets.sources import list_sources
from hpo.datasets.split_record import SplitRecord
from hpo.datasets.splitting import complete_splits

_PIXELS_FOR_STATISTICS = 2_000_000
_RELABELLED = "data.relabel applies to every split. If only labels that a model doubted were checked, scores rise."


def load(
    source: Source,
    progress: ProgressCallback = no_progress,
    manifest: Manifest | None = None,
    earlier: SplitRecord | None = None,
    find_shots: ShotFinder | None = None,
) -> ImageSet:
    """Decodes the images, finds their copies and other shots, makes any missing splits, and computes their statistics.

    Args:
        manifest: Saves listing the user's own images, if that has been done already.
        earlier: The record of the sweep that is continued. If its images are these, they keep their copies and shots.
        find_shots: Searches the user's own images for other shots. Without it, only copies are found.
    """
    if source.path is not None:
        manifest = manifest or list_sources(source)
        name, decoded = source.path.name, read_own_images(source.path, manifest, source, progress)
    else:
        assert source.dataset is not None
        name, decoded = source.dataset, read_builtin(source.dataset, source, progress)
    labels, classes = decoded.annotations.labels, decoded.annotations.classes
    listed, list_warnings = np.arange(0), list[str]()
    if source.leave_out and decoded.manifest:
        listed, list_warnings = listed_rows(source.leave_out, decoded.manifest)
    resize, shape = source.resize, [int(size) for size in decoded.pixels.shape]
    # `crop` is left out, so that the fingerprints of sweeps from before `data.resize` still hold.
    preprocessing: tuple[object, ...] = (decoded.content_digest, shape) + (() if resize == "crop" else (resize,))
    preprocessing += () if decoded.levels in (None, *STANDARD_LEVELS) else (decoded.levels,)
    preprocessing += (list(source.bands),) if source.bands else ()
    pixels_digest = digest(*preprocessing, DECODER_VERSION)
    if earlier is None or earlier.content_digest != decoded.content_digest:
        earlier = _unsplit_record(decoded, pixels_digest, find_shots)
    inventory = _split(name, decoded, source, earlier, listed)
    splits = inventory.record.splits
    mean, std = _mean_and_std(decoded, splits["train"])
    numbers = np.argwhere(labels) if labels.ndim > 1 else labels
    fingerprint = digest(*preprocessing, classes, numbers.tolist(), [splits[split].tolist() for split in SPLITS])
    about_images = list(inventory.warnings(labels)) if decoded.manifest else []
    if source.relabel:
        about_images.append(_RELABELLED)
    about_scores = (*about_images, *_missing_class_warnings(labels, classes, splits))
    return ImageSet(
        name,
        decoded.pixels,
        labels,
        splits,
        classes,
        mean,
        std,
        fingerprint,
        warnings=(*decoded.warnings, *list_warnings),
        resize=resize,
        pixels_digest=pixels_digest,
        uncropped=decoded.uncropped,
        levels=decoded.levels,
        bands=list(source.bands) or None,
        score_warnings=() if source.train_on_all else about_scores,
        test_was_cut=len(splits["test"]) > 0
        and not np.isin(splits["test"], decoded.annotations.splits.get("test", ())).any(),
        copies=inventory.record.copies,
        related=inventory.related,
        tests_for_shots=bool(inventory.record.unchecked) and source.duplicates == "group",
        inventory=inventory,
    )


def _unsplit_record(decoded: DecodedImages, pixels_digest: str, find_shots: ShotFinder | None) -> SplitRecord:
    """Finds the images' copies and other shots. A built-in set is used as it was published, so it has none."""
    keys, unchecked = decoded.keys, None
    shots = np.arange(len(keys.pixels))
    if decoded.manifest is None:
        return SplitRecord(decoded.content_digest, keys, shots, shots, {}, unchecked)
    try:
        shots = find_shots(decoded, pixels_digest) if find_shots else shots
    except ShotsUncheckedError as error:
        unchecked = str(error)
    lookalikes = keys.lookalikes()
    copies = keys.copies(lookalikes, decoded.pixels)
    is_too_alike = dominates_a_class(shots, copies, strata_of(decoded.annotations.labels))
    shots = connect(len(shots), lookalikes, equal_pairs(np.where(is_too_alike, 0, shots + 1)))
    return SplitRecord(decoded.content_digest, keys, copies, shots, {}, unchecked, int(is_too_alike.sum()))


def _split(name: str, decoded: DecodedImages, source: Source, found: SplitRecord, listed: Rows) -> Inventory:
    """The `listed` rows are left out only here, so that the cached pixels and features of the others stay valid."""
    annotations, keys = decoded.annotations, decoded.keys
    kept = {split: rows[~np.isin(rows, listed)] for split, rows in annotations.splits.items()}
    annotations = replace(annotations, splits=kept)
    if decoded.manifest is None:
        found, related, leaking = replace(found, unchecked=None), found.shots, found.shots
    else:
        shots = found.copies if _tie_groups_together(found.shots, keys, annotations.labels) else found.shots
        related, leaking = keys.related(shots), keys.leaking(found.copies, shots)
    if source.duplicates == "group" and len(np.unique(related)) < len(related):
        annotations = replace(annotations, groups=related.tolist())
    splits = complete_splits(annotations, source, leaking)
    record = replace(found, keys=keys, splits=splits, group_patterns=group_patterns(source))
    return Inventory(name, record, related, leaking, decoded.manifest, listed)


def _tie_groups_together(shots: Rows, keys: ImageKeys, labels: Labels) -> bool:
    """Whether so many shots lie in different groups that no split could keep both the groups and the shots whole."""
    images, strata = np.arange(len(shots)), strata_of(labels)
    alone, tied = (dominates_a_class(keys.related(each), images, strata).sum() for each in (images, shots))
    return bool(keys.groups.any() and tied > alone)


def _mean_and_std(decoded: DecodedImages, train: Rows) -> tuple[list[float], list[float]]:
    """The mean and standard deviation per channel, in 0..1, from an evenly spaced sample of the training pixels."""
    _, height, width, channels = decoded.pixels.shape
    images_wanted = max(100, _PIXELS_FOR_STATISTICS // (height * width))
    image_stride = max(1, len(train) // images_wanted)
    sample = decoded.pixels[train[::image_stride]].reshape(-1, channels)
    pixel_stride = max(1, len(sample) // _PIXELS_FOR_STATISTICS)
    levels = sample[::pixel_stride] / 255
    return levels.mean(axis=0).round(4).tolist(), levels.std(axis=0).clip(min=0.01).round(4).tolist()


def _missing_class_warnings(labels: Labels, classes: list[str], splits: dict[str, Rows]) -> Iterator[str]:
    """Warns of classes that have no image in the validation or test split."""
    for split, score in {"val": "the search", "test": "the test accuracy"}.items():
        absent = np.flatnonzero(class_counts(labels[splits[split]], len(classes)) == 0)
        if len(absent) and len(splits[split]):
            names = ", ".join(f"'{classes[label]}'" for label in absent[:3]) + (", ..." if len(absent) > 3 else "")
            yield f"The {split} split has no image of {len(absent):,} class(es), so {score} overlooks them: {names}."
