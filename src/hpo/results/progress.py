"""The best score so far, against the compute spent."""

from collections.abc import Sequence
from typing import NamedTuple

from hpo.domain.metric import Metric
from hpo.domain.trial import BROKEN, Trial


class Step(NamedTuple):
    seconds: float
    """Of training and validation, summed over all trials."""
    value: float
    trial: int
    at: float


def best_so_far(trials: Sequence[Trial], metric: Metric) -> list[Step]:
    steps: list[Step] = []
    seconds = 0.0
    for result, trial in sorted(((r, t) for t in trials for r in t.history), key=lambda pair: pair[0].finished_at):
        seconds += result.seconds
        value = getattr(result, metric.name)
        if trial.state not in BROKEN and (not steps or metric.loss(value) < metric.loss(steps[-1].value)):
            steps.append(Step(seconds, value, trial.number, result.finished_at))
    return steps
