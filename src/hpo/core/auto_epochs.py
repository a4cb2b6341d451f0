"""The rules of `epochs: auto` that the scheduler and the training code share.

Such a trial's progress is counted in seconds of training, so that trials of any cost are compared at equal expense.
The rungs are the same in every sweep, so a sweep whose budget is raised keeps its comparisons.
"""

import math
from collections.abc import Sequence

from hpo.core.metric import Metric
from hpo.core.trial import Result, Trial, TrialState

RUNG_SECONDS = tuple(2.0**exponent for exponent in range(-3, 22))
"""From an eighth of a second to 24 days."""
_FIRST_UNASKED_RESULT_SECONDS = 4.0
_PATIENCE_RESULTS, _PATIENCE_EPOCHS, _PATIENCE_FACTOR = 3, 2, 2
_SOLVED_ACCURACY = 0.995


def most_validated_images(classes: int) -> int:
    """Of a larger validation split, all trials are validated on the same random sample of this size."""
    return max(2_000, 10 * classes)


def next_rung_seconds(training_seconds: float) -> float:
    return next((rung for rung in RUNG_SECONDS if rung > training_seconds), 2 * training_seconds)


def next_result_seconds(training_seconds: float) -> float:
    """When a trial is next validated, if its job goes on: at each rung, and once between two rungs."""
    rung = next_rung_seconds(training_seconds)
    between = rung / math.sqrt(2)
    return max(_FIRST_UNASKED_RESULT_SECONDS, between if between > training_seconds else rung)


def solved_accuracy(trial: Trial) -> float | None:
    """A finished probe's accuracy in cross-validation, if it is so high that no other trial could show a gain."""
    accuracy: float = trial.history[-1].metrics.get("cv_accuracy", 0) if trial.state is TrialState.COMPLETED else 0
    return accuracy if accuracy >= _SOLVED_ACCURACY else None


def has_plateaued(history: Sequence[Result], metric: Metric) -> bool:
    """Whether a trial has stopped improving.

    It has once its best result is three results and two epochs old, and it has trained for twice as long as it took
    to get there.
    """
    best = metric.best_result(history)
    if best is None:
        return False
    later = [result for result in history if result.epoch > best.epoch]
    long_enough = max(_PATIENCE_FACTOR * best.epoch, best.epoch + _PATIENCE_EPOCHS)
    return len(later) >= _PATIENCE_RESULTS and later[-1].epoch >= long_enough
