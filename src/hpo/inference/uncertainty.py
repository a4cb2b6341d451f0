"""How far a classifier's scores can be trusted: 95% intervals from resampling whole groups of images.

Ten slices of one patient say less than ten patients do. The spread of a score over the resamples shows how many
independent images they are worth, and the interval is Wilson's for that many. Unlike the resamples' own percentiles,
it does not shrink to a point for a class that was always right.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpo.core.intervals import wilson_interval
from hpo.core.trial import Evaluation
from hpo.datasets.arrays import Labels, Rows
from hpo.inference.calibration import reliability
from hpo.inference.scores import Probabilities, class_masks, class_rates, predictions_of

_RESAMPLES = 200
_MOST_CELLS_FOR_AREAS = 2_000_000
"""With more images times classes, AUC and average precision get no interval, since it would take many seconds."""

Weights = NDArray[np.float32]
"""(resample, image): how often each image was drawn."""
Mask = NDArray[np.bool_]


def with_uncertainty(
    evaluation: Evaluation, probabilities: Probabilities, labels: Labels, groups: Rows, predicted: Labels | None = None
) -> Evaluation:
    """Adds the `intervals` of the scores, and the `calibration` of the probabilities, to an evaluation's details."""
    found = intervals(
        evaluation.metrics, probabilities, labels, evaluation.details.get("thresholds"), groups, predicted
    )
    details = {**evaluation.details, "intervals": found, "calibration": reliability(probabilities, labels)}
    return replace(evaluation, details=details)


def intervals(
    metrics: Mapping[str, float],
    probabilities: Probabilities,
    labels: Labels,
    thresholds: Sequence[float] | None,
    groups: Rows,
    predicted: Labels | None = None,
) -> dict[str, Any]:
    """[low, high] for the headline `metrics` by name, and under `recall` for each class, or None if it has no image."""
    predicted = predictions_of(probabilities, thresholds) if predicted is None else predicted
    has, is_given = class_masks(labels, predicted, probabilities.shape[1])
    distinct, groups = np.unique(groups, return_inverse=True)
    draws = np.random.RandomState(0).multinomial(len(distinct), [1 / len(distinct)] * len(distinct), _RESAMPLES)
    weights = draws[:, groups].astype(np.float32)
    images = weights.sum(axis=1)
    counts = (weights @ each for each in (has, is_given, has & is_given))
    by_class = class_rates(*counts, images=images[:, None], multi_label=bool(thresholds))
    if has.size <= _MOST_CELLS_FOR_AREAS:
        areas = np.array([_areas(weights, *each) for each in zip(probabilities.T, has.T, strict=True)])
        by_class |= {"auc": areas[:, 0].T, "average_precision": areas[:, 1].T}

    def of_proportion(value: float, resampled: NDArray[Any], members: Rows) -> list[float]:
        fewest = len(np.unique(members))
        return list(wilson_interval(value, np.clip(_effective_count(value, resampled, fewest), fewest, len(members))))

    is_right = (has == is_given).all(axis=1)
    found: dict[str, Any] = {"accuracy": of_proportion(metrics["accuracy"], weights @ is_right / images, groups)}
    for name in (name for name in metrics if name in by_class):
        means = np.ma.masked_invalid(by_class[name]).mean(axis=1).filled(np.nan)
        value = min(1.0, metrics[name])
        found[name] = list(wilson_interval(value, _effective_count(value, means, len(distinct))))
    found["recall"] = [
        of_proportion(float(given[own].mean()), resampled, groups[own]) if own.any() else None
        for own, given, resampled in zip(has.T, is_given.T, by_class["recall"].T, strict=True)
    ]
    return found


def _effective_count(value: float, resampled: NDArray[Any], groups: int) -> float:
    """The number of independent trials that would make a proportion vary as much. Without a spread, the `groups`."""
    defined = resampled[~np.isnan(resampled)]
    variance = float(defined.var()) if len(defined) else 0.0
    return value * (1 - value) / variance if variance > 1e-12 and 0 < value < 1 else groups


def _areas(weights: Weights, column: Probabilities, is_positive: Mask) -> tuple[NDArray[Any], NDArray[Any]]:
    """One class's ROC AUC and average precision in each resample. NaN where one is undefined."""
    positives = column[is_positive]

    def drawn_below(is_counted: Mask, *sides: Any) -> list[NDArray[Any]]:
        """The weight of the counted images under each positive's probability, and last that of all of them."""
        order = np.flatnonzero(is_counted)[column[is_counted].argsort()]
        sums = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
        return [*(sums[:, column[order].searchsorted(positives, side)] for side in sides), sums[:, -1:]]

    lower, not_higher, all_negatives = drawn_below(~is_positive, "left", "right")
    lower_positives, all_positives = drawn_below(is_positive, "left")
    true_alarms, false_alarms = all_positives - lower_positives, all_negatives - lower
    with np.errstate(invalid="ignore"):
        auc, precision = (lower + not_higher) / 2 / all_negatives, true_alarms / (true_alarms + false_alarms).clip(1)
        shares = weights[:, is_positive] / all_positives
    undefined = np.where(all_positives[:, 0], 0, np.nan)
    return (shares * auc).sum(axis=1) + undefined, (shares * precision).sum(axis=1) + undefined
