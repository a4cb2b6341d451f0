"""Loads the dataset that a sweep file's `data` section describes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hpo.core.hashing import digest
from hpo.vision.data.builtin import read_builtin
from hpo.vision.data.image_set import SPLITS, ImageSet, Labels, Rows, class_counts
from hpo.vision.data.levels import STANDARD_LEVELS
from hpo.vision.data.manifest import Manifest
from hpo.vision.data.own_images import list_images, read_own_images
from hpo.vision.data.source import DecodedImages, ProgressCallback, Source, no_progress
from hpo.vision.data.splitting import complete_splits

_PIXELS_FOR_STATISTICS = 2_000_000


def load(source: Source, progress: ProgressCallback = no_progress, manifest: Manifest | None = None) -> ImageSet:
    """Decodes the images, makes any missing splits, and computes the normalisation and the fingerprint.

    `manifest` saves listing the user's own images, if that has been done already.
    """
    if source.path is not None:
        manifest = manifest or list_images(source.path, source)
        name, decoded = source.path.name, read_own_images(source.path, manifest, source, progress)
    else:
        assert source.dataset is not None
        name, decoded = source.dataset, read_builtin(source.dataset, source, progress)
    labels, classes = decoded.annotations.labels, decoded.annotations.classes
    splits = complete_splits(decoded.annotations, source)
    mean, std = _mean_and_std(decoded, splits["train"])
    resize, shape = source.resize or "crop", [int(size) for size in decoded.pixels.shape]
    # `crop` is left out, so that the fingerprints of sweeps from before `data.resize` still hold.
    preprocessing: tuple[object, ...] = (decoded.content_digest, shape) + (() if resize == "crop" else (resize,))
    preprocessing += () if decoded.levels in (None, *STANDARD_LEVELS) else (decoded.levels,)
    numbers = np.argwhere(labels) if labels.ndim > 1 else labels
    fingerprint = digest(*preprocessing, classes, numbers.tolist(), [splits[split].tolist() for split in SPLITS])
    warnings = (
        *decoded.warnings,
        *_leakage_warnings(decoded, splits),
        *_missing_class_warnings(labels, classes, splits),
    )
    images = ImageSet(name, decoded.pixels, labels, splits, classes, mean, std, fingerprint, warnings, resize)
    return replace(images, pixels_digest=digest(*preprocessing), uncropped=decoded.uncropped, levels=decoded.levels)


def _mean_and_std(decoded: DecodedImages, train: Rows) -> tuple[list[float], list[float]]:
    """The mean and standard deviation per channel, in 0..1, from an evenly spaced sample of the training pixels."""
    _, height, width, channels = decoded.pixels.shape
    images_wanted = max(100, _PIXELS_FOR_STATISTICS // (height * width))
    image_stride = max(1, len(train) // images_wanted)
    sample = decoded.pixels[train[::image_stride]].reshape(-1, channels)
    pixel_stride = max(1, len(sample) // _PIXELS_FOR_STATISTICS)
    levels = sample[::pixel_stride] / 255
    return levels.mean(axis=0).round(4).tolist(), levels.std(axis=0).clip(min=0.01).round(4).tolist()


def _leakage_warnings(decoded: DecodedImages, splits: dict[str, Rows]) -> Iterator[str]:
    """Warns of identical images that are in more than one split."""
    split_of = np.empty(decoded.pixels.shape[0], dtype=object)
    for split, rows in splits.items():
        split_of[rows] = split
    by_split = ({split_of[row]: file for row, file in duplicates.items()} for duplicates in decoded.duplicates)
    if leaks := [files for files in by_split if len(files) > 1]:
        examples = "; ".join(" = ".join(f"{file} ({split})" for split, file in leak.items()) for leak in leaks[:3])
        yield f"{len(leaks)} identical image(s) are in more than one split, which flatters the scores: {examples}."


def _missing_class_warnings(labels: Labels, classes: list[str], splits: dict[str, Rows]) -> Iterator[str]:
    """Warns of classes that have no image in the validation or test split."""
    for split, score in {"val": "the search", "test": "the test accuracy"}.items():
        absent = np.flatnonzero(class_counts(labels[splits[split]], len(classes)) == 0)
        if len(absent) and len(splits[split]):
            names = ", ".join(f"'{classes[label]}'" for label in absent[:3]) + (", ..." if len(absent) > 3 else "")
            yield f"The {split} split has no image of {len(absent):,} class(es), so {score} overlooks them: {names}."
