"""The scores of a classifier's probabilities, and a multi-label model's thresholds.

Tests hold each score equal to scikit-learn's. That is not used here, since importing it would delay every worker's
first result by over a second.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpo.core.trial import Evaluation
from hpo.datasets.arrays import Labels
from hpo.models.card import DEFAULT_THRESHOLD

Probabilities = NDArray[np.float32]
"""(image, class)"""
_TOP, _THRESHOLD_FOLDS = 5, 5
_LARGEST_MATRIX = 20


def score(
    probabilities: Probabilities,
    labels: Labels,
    loss: float,
    thresholds: Sequence[float] | None,
    predicted: Labels | None = None,
) -> Evaluation:
    """Scores a single-label model or, with `thresholds`, a multi-label one. `predicted` follows from them if unset.

    Means over classes leave out those for which a score is undefined, as the recall of a class with no images is.
    A metric that is undefined for every class is left out.

    The details hold `confusion`, with [true class, predicted class, count] for each pair that occurs. Those of a
    multi-label model hold its `thresholds` instead, and `counts`: for each class, the images that have it, those
    that were given it, and those of both kinds.
    """
    classes = np.arange(probabilities.shape[1])
    predicted = predictions_of(probabilities, thresholds) if predicted is None else predicted
    has, is_given = class_masks(labels, predicted, len(classes))
    actual, claimed, right = (np.count_nonzero(each, axis=0) for each in (has, is_given, has & is_given))
    rates = class_rates(actual, claimed, right, images=len(has), multi_label=bool(thresholds))
    areas = np.array([_areas(column, is_positive) for column, is_positive in zip(probabilities.T, has.T, strict=True)])
    by_class = {name: rates[name] for name in ("balanced_accuracy", "f1")}
    by_class |= {"auc": areas[:, 0], "average_precision": areas[:, 1]}
    metrics = {"loss": loss, "accuracy": float((has == is_given).all(axis=1).mean())}
    metrics |= {name: float(np.nanmean(values)) for name, values in by_class.items() if not np.isnan(values).all()}
    details: dict[str, Any]
    if thresholds:
        details = {"thresholds": list(thresholds), "counts": np.column_stack([actual, claimed, right]).tolist()}
    else:
        own = probabilities[has][:, None]
        ahead = (probabilities > own) | ((probabilities == own) & (classes > labels[:, None]))
        metrics["top5_accuracy"] = float((np.count_nonzero(ahead, axis=1) < _TOP).mean())
        pairs = np.unique(np.column_stack([labels, predicted]), axis=0, return_counts=True)
        details = {"confusion": np.column_stack(pairs).tolist()}
    return Evaluation(metrics, len(labels), details)


def class_masks(labels: Labels, predicted: Labels, classes: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Two (image, class) masks: of the classes that each image has, and of those that it was given."""
    has, is_given = (each[:, None] == np.arange(classes) if each.ndim == 1 else each for each in (labels, predicted))
    return has.astype(bool), is_given


def class_rates(
    actual: NDArray[Any], claimed: NDArray[Any], right: NDArray[Any], *, images: Any, multi_label: bool
) -> dict[str, NDArray[Any]]:
    """Each class's scores, from how many images have it, were given it, and both. NaN where one is undefined."""
    with np.errstate(invalid="ignore"):
        recall, f1 = right / actual, 2 * right / (actual + claimed)
        specificity = 1 - (claimed - right) / (images - actual)
    return {"recall": recall, "balanced_accuracy": (recall + specificity) / 2 if multi_label else recall, "f1": f1}


def predictions_of(probabilities: Probabilities, thresholds: Sequence[float] | None) -> Labels:
    """Each image's class or, with `thresholds`, an (image, class) matrix that is True for its labels."""
    predicted: Labels = probabilities >= np.array(thresholds) if thresholds else probabilities.argmax(axis=1)
    return predicted


def choose_thresholds(probabilities: Probabilities, labels: Labels) -> list[float]:
    """For each class, the threshold with the best F1. It lies midway between two images' probabilities."""

    def best(column: Probabilities, has: Labels) -> float:
        order = np.argsort(-column)
        ranked, right = column[order].astype(float), has[order].cumsum()
        if not has.any():
            return DEFAULT_THRESHOLD
        below = np.append(ranked[1:], 0)
        f1 = np.where(ranked > below, 2 * right / (right[-1] + np.arange(1, len(ranked) + 1)), -1)
        return float((ranked + below)[f1.argmax()] / 2)

    return list(map(best, probabilities.T, labels.T))


def cross_validated_predictions(probabilities: Probabilities, labels: Labels) -> Labels:
    """Each image's labels by thresholds that were chosen on other images, so that the choice flatters no score."""
    folds, predicted = np.arange(len(labels)) % _THRESHOLD_FOLDS, np.empty(labels.shape, bool)
    for fold in np.unique(folds):
        thresholds = choose_thresholds(probabilities[folds != fold], labels[folds != fold])
        predicted[folds == fold] = predictions_of(probabilities[folds == fold], thresholds)
    return predicted


def _areas(column: Probabilities, is_positive: NDArray[np.bool_]) -> tuple[float, float]:
    """One class's area under the ROC curve, and its average precision. NaN where one is undefined."""
    positives, negatives = np.sort(column[is_positive]), np.sort(column[~is_positive])
    if not len(positives):
        return np.nan, np.nan
    lower, not_higher = (negatives.searchsorted(positives, side) for side in ("left", "right"))
    true_alarms, false_alarms = len(positives) - positives.searchsorted(positives), len(negatives) - lower
    auc = (lower + not_higher).mean() / 2 / len(negatives) if len(negatives) else np.nan
    return auc, (true_alarms / (true_alarms + false_alarms)).mean()


@dataclass(frozen=True)
class ClassScore:
    index: int
    name: str
    images: int
    recall: float | None
    precision: float | None
    f1: float
    recall_interval: list[float] | None


def class_scores(evaluation: Evaluation, classes: Sequence[str]) -> list[ClassScore]:
    """The scores of each class, worst first. A class that no image has and none was given has no score."""
    actual, claimed, right = Counter[int](), Counter[int](), Counter[int]()
    for label, predicted, images in evaluation.details.get("confusion", ()):
        actual[label] += images
        claimed[predicted] += images
        right[label] += images * (label == predicted)
    for label, counts in enumerate(evaluation.details.get("counts", ())):
        actual[label], claimed[label], right[label] = counts
    recall_intervals = evaluation.details.get("intervals", {}).get("recall") or [None] * len(classes)
    scores = [
        ClassScore(
            index,
            classes[index],
            actual[index],
            recall=right[index] / actual[index] if actual[index] else None,
            precision=right[index] / claimed[index] if claimed[index] else None,
            f1=2 * right[index] / (actual[index] + claimed[index]),
            recall_interval=recall_intervals[index],
        )
        for index in actual + claimed
    ]
    return sorted(scores, key=lambda each: (each.f1, each.index))


def confusion_rows(test: Evaluation, scores: Sequence[ClassScore]) -> list[tuple[ClassScore, list[int]]]:
    """Each true class with its counts by predicted class. Of many classes, those most often mixed up are kept."""
    counts = {(label, predicted): images for label, predicted, images in test.details["confusion"]}
    mixed = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda pair: -counts[pair])
    candidates = [*(index for pair in mixed for index in pair), *(score.index for score in scores)]
    kept = sorted(list(dict.fromkeys(candidates))[:_LARGEST_MATRIX])
    by_index = {score.index: score for score in scores}
    return [(by_index[label], [counts.get((label, predicted), 0) for predicted in kept]) for label in kept]
