"""The metrics that a sweep can optimise, and how they score a trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpo.core.trial import BROKEN, EpochResult, Trial


@dataclass(frozen=True)
class Metric:
    name: str
    maximize: bool

    def loss(self, value: float | None) -> float:
        """Orders values from best to worst, with "no value" last."""
        if value is None:
            return math.inf
        return -value if self.maximize else value

    def best_epoch(self, history: Sequence[EpochResult]) -> EpochResult:
        """The earliest epoch with the best value."""
        return min(history, key=lambda result: self.loss(getattr(result, self.name)))

    def score(self, trial: Trial, epochs: int | None = None) -> float | None:
        """The trial's best value in its first `epochs`. A broken trial has none."""
        if trial.state in BROKEN or not trial.history:
            return None
        return float(getattr(self.best_epoch(trial.history[:epochs]), self.name))


class Cost(Metric):
    """A property of a trial's network, which a Pareto search weighs against the learning metric."""

    def score(self, trial: Trial, epochs: int | None = None) -> float | None:
        return None if trial.state in BROKEN else getattr(trial, self.name)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("val_accuracy", maximize=True),
        Metric("val_balanced_accuracy", maximize=True),
        Metric("val_f1", maximize=True),
        Metric("val_loss", maximize=False),
    )
}
COSTS = {name: Cost(name, maximize=False) for name in ("num_parameters", "flops", "latency_ms")}


def objectives_of(written: str | Sequence[str]) -> tuple[Metric, ...]:
    """From a sweep's resolved `metric`: the learning metric, then any costs."""
    learning, *costs = [written] if isinstance(written, str) else written
    return METRICS[learning], *(COSTS[name] for name in costs)
