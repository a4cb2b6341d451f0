"""Compares two models on the same images, with paired intervals that count a group of images as one draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpo.core.errors import InputError
from hpo.datasets.arrays import Rows
from hpo.datasets.detection.readings import some_of
from hpo.datasets.duplicates import connect, equal_pairs
from hpo.datasets.manifest import spelling_key
from hpo.inference.scores import class_masks
from hpo.inference.scoring import Classified


@dataclass(frozen=True)
class Comparison:
    """How a new model did against an old one, on the images that neither has seen."""

    images: int
    old: float
    """The old model's accuracy."""
    new: float
    difference: float
    interval: tuple[float, float]
    """The 95% interval of the difference."""
    verdict: str
    balanced_accuracy: dict[str, Any]
    """`old`, `new`, `difference` and `interval` of the mean recall."""
    classes: dict[str, dict[str, Any]]
    """The same of each class's recall, with its `images`. The class that has lost most is first."""
    disagreements: list[dict[str, str]]
    """The `path` and `label` of each image on which the `old` and the `new` prediction differ."""
    warnings: list[str]


def paired_difference(
    old: NDArray[np.bool_], new: NDArray[np.bool_], groups: Rows, weights: NDArray[Any] | None = None
) -> dict[str, Any]:
    """The shares of the images that two models get right, and their difference with its 95% interval.

    This is McNemar's test, with its continuity correction, on the sum within each group (Durkalski et al., 2003). One
    more disagreement is added to the variance, so that the interval does not shrink to a point where there is none.
    """
    shares = np.full(len(old), 1 / len(old)) if weights is None else weights / weights.sum()
    gains = np.bincount(np.unique(groups, return_inverse=True)[1], shares * (new.astype(int) - old))
    difference, one_image = float(gains.sum()), float(shares.max())
    reach = 1.96 * math.sqrt(float(gains @ gains) + one_image**2) + one_image
    interval = max(-1.0, difference - reach), min(1.0, difference + reach)
    return {"old": float(shares @ old), "new": float(shares @ new), "difference": difference, "interval": interval}


def compare(old: Classified, new: Classified, warnings: Sequence[str]) -> Comparison:
    """Takes the images that both have classified. A class counts if both models have it."""
    if (old.thresholds is None) != (new.thresholds is None):
        raise InputError("One model gives an image several labels and the other one, so they do not compare.")
    paths, in_old, in_new = np.intersect1d(old.paths.astype(str), new.paths.astype(str), return_indices=True)
    if not len(paths):
        raise InputError("One model or the other has seen each of these images, or lacks its class. Give new images.")
    old_numbers = {spelling_key(name): number for number, name in enumerate(old.classes)}
    old_numbers |= {name: number for number, name in enumerate(old.classes)}
    pairs = {name: old_numbers.get(name, old_numbers.get(spelling_key(name))) for name in new.classes}
    shared = {name: number for name, number in pairs.items() if number is not None}
    old_given = class_masks(old.labels, old.predicted, len(old.classes))[1][in_old][:, list(shared.values())]
    columns = [new.classes.index(name) for name in shared]
    has, new_given = (mask[in_new][:, columns] for mask in class_masks(new.labels, new.predicted, len(new.classes)))
    groups = connect(len(paths), equal_pairs(old.groups[in_old] + 1), equal_pairs(new.groups[in_new] + 1))

    accuracy = paired_difference((old_given == has).all(axis=1), (new_given == has).all(axis=1), groups)
    images, labels = has.nonzero()
    balanced = paired_difference(old_given[has], new_given[has], groups[images], 1 / has.sum(axis=0)[labels])
    classes = {
        name: {"images": int(own.sum()), **paired_difference(old_given[own, at], new_given[own, at], groups[own])}
        for at, (name, own) in enumerate(zip(shared, has.T, strict=True))
        if own.any()
    }
    classes = dict(sorted(classes.items(), key=lambda item: item[1]["difference"]))
    old_rows, new_rows = list(old.rows()), list(new.rows())
    disagreements = [
        {"path": str(paths[at]), "label": new_rows[in_new[at]]["label"]}
        | {"old": old_rows[in_old[at]]["predicted"], "new": new_rows[in_new[at]]["predicted"]}
        for at in np.flatnonzero((old_given != new_given).any(axis=1))
    ]
    return Comparison(
        len(paths),
        **accuracy,
        verdict=_verdict(accuracy, classes),
        balanced_accuracy=balanced,
        classes=classes,
        disagreements=disagreements,
        warnings=list(warnings),
    )


def _verdict(accuracy: dict[str, Any], classes: dict[str, dict[str, Any]]) -> str:
    low, high = accuracy["interval"]
    if low > 0:
        text = "NEW is more accurate, by more than chance would explain."
    elif high < 0:
        text = "NEW is less accurate, by more than chance would explain."
    else:
        text = "The difference in accuracy could be chance."
    if fallen := [name for name, recall in classes.items() if recall["difference"] < -1e-9]:
        clearly = [name for name in fallen if classes[name]["interval"][1] < 0]
        text += f" NEW misses more images of {some_of(fallen)}"
        text += f", and clearly so of {some_of(clearly)}." if clearly else ", though that could be chance."
    return text
