"""How a test score is presented: with its 95% interval, and beside the score of a constant answer."""

import math
from collections import Counter
from typing import Any

from hpo.core.trial import Evaluation

_Z = 1.959964


def wilson_interval(proportion: float, count: float) -> tuple[float, float]:
    centre = proportion + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(proportion * (1 - proportion) / count + _Z**2 / (4 * count**2))
    return (centre - reach) / (1 + _Z**2 / count), (centre + reach) / (1 + _Z**2 / count)


def score_intervals(test: Evaluation) -> dict[str, tuple[float, float]]:
    """By metric. A test that hpo 0.2 ran has only that of its accuracy, which takes the images as independent."""
    found = test.details.get("intervals") or {"accuracy": wilson_interval(test.metrics["accuracy"], test.samples)}
    return {name: (found[name][0], found[name][1]) for name in test.metrics if name in found}


def describe_test(test: Evaluation) -> dict[str, Any]:
    """A test's scores as plain JSON, for a model card."""
    scores = {"images": test.samples, "metrics": dict(test.metrics), "intervals": score_intervals(test)}
    return scores | {"calibration_error": test.details.get("calibration", {}).get("error")}


def headline_metrics(test: Evaluation, sweeps_metric: str) -> list[str]:
    """The sweep's own metric, unless that is the loss or is undefined on the test split, and then the accuracy."""
    names = dict.fromkeys([sweeps_metric.removeprefix("val_"), "accuracy"])
    return [name for name in names if name != "loss" and name in test.metrics]


def one_class_score(test: Evaluation, name: str) -> float | None:
    """What a single-label model would score by always answering the most common class. None if that is not known."""
    images = Counter[int]()
    for label, _, count in test.details.get("confusion", ()):
        images[label] += count
    if not images:
        return None
    share, classes = max(images.values()) / images.total(), len(images)
    scores = {"accuracy": share, "balanced_accuracy": 1 / classes, "f1": 2 * share / (1 + share) / classes, "auc": 0.5}
    return scores.get(name)
