"""From a source to a split image set."""

from collections.abc import Iterator

import numpy as np

from hpo.core.hashing import digest
from hpo.vision.data.builtin import read_builtin
from hpo.vision.data.image_set import SPLITS, ImageSet, Rows
from hpo.vision.data.own_images import read_own_images
from hpo.vision.data.source import Labelled, ProgressCallback, Source, no_progress
from hpo.vision.data.splitting import complete_splits

_PIXELS_FOR_STATISTICS = 2_000_000


def load(source: Source, track: ProgressCallback = no_progress) -> ImageSet:
    if source.path is not None:
        name, labelled = source.path.name, read_own_images(source.path, source, track)
    else:
        assert source.dataset is not None
        name, labelled = source.dataset, read_builtin(source.dataset, source, track)
    labels, classes = labelled.annotations.labels, labelled.annotations.classes
    splits = complete_splits(labelled.annotations, source)
    mean, std = _statistics(labelled, splits["train"])
    fingerprint = digest(
        labelled.content_digest,
        [int(size) for size in labelled.pixels.shape],
        classes,
        labels.tolist(),
        [splits[split].tolist() for split in SPLITS],
    )
    warnings = (*labelled.warnings, *_leaks(labelled, splits), *_unscored(labels, classes, splits))
    return ImageSet(name, labelled.pixels, labels, splits, classes, mean, std, fingerprint, warnings)


def _statistics(labelled: Labelled, train: Rows) -> tuple[list[float], list[float]]:
    _, height, width, channels = labelled.pixels.shape
    images = max(100, _PIXELS_FOR_STATISTICS // (height * width))
    sample = labelled.pixels[train[:: max(1, len(train) // images)]].reshape(-1, channels)
    levels = sample[:: max(1, len(sample) // _PIXELS_FOR_STATISTICS)] / 255
    return levels.mean(axis=0).round(4).tolist(), levels.std(axis=0).clip(min=0.01).round(4).tolist()


def _leaks(labelled: Labelled, splits: dict[str, Rows]) -> Iterator[str]:
    split_of = np.empty(labelled.pixels.shape[0], dtype=object)
    for split, rows in splits.items():
        split_of[rows] = split
    by_split = ({split_of[row]: file for row, file in duplicates.items()} for duplicates in labelled.duplicates)
    if leaks := [files for files in by_split if len(files) > 1]:
        examples = "; ".join(" = ".join(f"{file} ({split})" for split, file in leak.items()) for leak in leaks[:3])
        yield f"{len(leaks)} identical image(s) are in more than one split, which flatters the scores: {examples}."


def _unscored(labels: Rows, classes: list[str], splits: dict[str, Rows]) -> Iterator[str]:
    for split, score in {"val": "the search", "test": "the test accuracy"}.items():
        if len(absent := np.setdiff1d(np.arange(len(classes)), labels[splits[split]])):
            names = ", ".join(f"'{classes[label]}'" for label in absent[:3]) + (", ..." if len(absent) > 3 else "")
            yield f"The {split} split has no image of {len(absent):,} class(es), so {score} overlooks them: {names}."
