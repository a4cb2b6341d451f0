"""The metrics that a sweep optimises, and how they score a trial."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hpo.core.trial import BROKEN, Result, SavedFile, Trial


@dataclass(frozen=True)
class Metric:
    name: str
    maximize: bool

    def loss(self, value: float | None) -> float:
        """Maps a value of this metric to one where lower is better. A missing value is the worst."""
        if value is None:
            return math.inf
        return -value if self.maximize else value

    def ranked_value(self, result: Result) -> float:
        """The one number by which a result is ordered: its value, improved by its margin."""
        return float(result.metrics[self.name]) + (result.margin if self.maximize else -result.margin)

    def rank_key(self, result: Result) -> tuple[bool, float]:
        """Sorts results from best to worst."""
        return result.intermediate, self.loss(self.ranked_value(result))

    def best_result(self, history: Iterable[Result]) -> Result | None:
        """The earliest of the best results or, of a trial whose results replace each other, the latest."""
        history = tuple(history)
        if history and (history[-1].single_pass or history[-1].unvalidated or history[0].intermediate):
            return history[-1]
        return min(history, key=self.rank_key, default=None)

    def best_checkpoint(self, history: Iterable[Result]) -> Result | None:
        """The best of the results that were saved with weights."""
        return self.best_result(result for result in history if result.weights)

    def best_weights(self, history: Iterable[Result]) -> SavedFile | None:
        best = self.best_checkpoint(history)
        return best.weights if best else None

    def score(self, trial: Trial) -> float | None:
        """The trial's best value so far. A trial that diverged or failed has none."""
        best = None if trial.state in BROKEN else self.best_result(trial.history)
        return float(best.metrics[self.name]) if best else None

    def ranked_score(self, trial: Trial) -> float | None:
        """The number by which the trial is ordered: its `score`, improved by that result's margin."""
        best = None if trial.state in BROKEN else self.best_result(trial.history)
        return self.ranked_value(best) if best else None

    def trial_loss(self, trial: Trial) -> float:
        """The trial's ranked score as a loss, for sorting trials from best to worst."""
        return self.loss(self.ranked_score(trial))

    def reaches(self, trial: Trial, target: float) -> bool:
        return self.loss(self.score(trial)) <= self.loss(target)


def objective_values(trial: Trial, objectives: Sequence[Metric], up_to_epoch: float = math.inf) -> list[float | None]:
    """The trial's value in each objective, all taken at its best result in the first objective.

    They therefore describe one checkpoint. An objective that results do not hold is read from the trial's
    measurements. A trial that diverged or failed has None throughout.
    """
    best = _best_up_to(trial, objectives[0], up_to_epoch)
    return [_value(trial, best, objective) if best else None for objective in objectives]


def objective_losses(trial: Trial, objectives: Sequence[Metric], up_to_epoch: float = math.inf) -> tuple[float, ...]:
    """What orders the trial in each objective, as of an epoch. Lower is better in each."""
    first, *others = objectives
    best = _best_up_to(trial, first, up_to_epoch)
    if best is None:
        return (math.inf,) * len(objectives)
    return first.loss(first.ranked_value(best)), *(each.loss(_value(trial, best, each)) for each in others)


def _best_up_to(trial: Trial, metric: Metric, epoch: float) -> Result | None:
    """A trial's first result always counts, even where it came after that epoch."""
    results = [result for result in trial.history if result.epoch <= epoch] or trial.history[:1]
    return None if trial.state in BROKEN else metric.best_result(results)


def _value(trial: Trial, result: Result, objective: Metric) -> float | None:
    value: float | None = result.metrics.get(objective.name, trial.measurements.get(objective.name))
    return value
