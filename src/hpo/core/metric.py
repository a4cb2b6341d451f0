"""The metrics that a sweep optimises, and how they score a trial."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cmp_to_key

from hpo.core.trial import BROKEN, Result, SavedFile, Trial

_RELIABLE_SAMPLE_SIZE = 500


@dataclass(frozen=True)
class Metric:
    name: str
    maximize: bool

    def loss(self, value: float | None) -> float:
        """Maps a value of this metric to one where lower is better. A missing value is the worst."""
        if value is None:
            return math.inf
        return -value if self.maximize else value

    def best_result(self, history: Iterable[Result]) -> Result | None:
        """The earliest result with the best value or, of a trial whose results replace each other, the latest."""
        history = tuple(history)
        if history and (history[-1].single_pass or history[-1].unvalidated or history[0].intermediate):
            return history[-1]
        return min(history, key=cmp_to_key(self.compare), default=None)

    def compare(self, one: Result, other: Result) -> int:
        """Negative if `one` is the better result, positive if `other` is, and else 0.

        Two results that were validated on different numbers of images are compared on the images that both have. On
        fewer than 500 a lead may well be luck, so there the one with fewer images must lead by more than chance.

        Two that were cross-validated over the same images are compared by that, since those images are far more.
        One that was not has to beat one that was by its `cv_margin`.
        """
        if one.intermediate != other.intermediate:
            return 1 if one.intermediate else -1
        sizes = [result.sample_size or math.inf for result in (one, other)]
        scores = one.metrics[self.name], other.metrics[self.name]
        margin = 0.0
        if None not in (one.cv_score, other.cv_score) and (one.epoch, sizes[0]) == (other.epoch, sizes[1]):
            scores = one.cv_score, other.cv_score
        elif sizes[0] != sizes[1]:
            shared = (pair for pair in zip(one.sample_scores, other.sample_scores, strict=False) if None not in pair)
            *_, scores = scores, *shared
            if min(sizes) < _RELIABLE_SAMPLE_SIZE:
                # Two standard errors of an accuracy of one half.
                margin = math.copysign(1 / math.sqrt(min(sizes)), sizes[1] - sizes[0])
        if (one.cv_score is None) != (other.cv_score is None):
            margin += other.cv_margin - one.cv_margin
        difference = self.loss(scores[0]) - self.loss(scores[1]) + margin
        return (difference > 0) - (difference < 0)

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

    def trial_loss(self, trial: Trial) -> float:
        """The trial's score as a loss, for sorting trials from best to worst."""
        return self.loss(self.score(trial))


def objective_values(trial: Trial, objectives: Sequence[Metric], up_to_epoch: float = math.inf) -> list[float | None]:
    """The trial's value in each objective, all taken at its best result in the first objective.

    They therefore describe one checkpoint. An objective that results do not hold is read from the trial's
    measurements. A trial that diverged or failed has None throughout.
    """
    # A trial's first result always counts, even where it came after `up_to_epoch`.
    results = [result for result in trial.history if result.epoch <= up_to_epoch] or trial.history[:1]
    best = None if trial.state in BROKEN else objectives[0].best_result(results)
    if best is None:
        return [None] * len(objectives)
    return [best.metrics.get(objective.name, trial.measurements.get(objective.name)) for objective in objectives]


def objective_losses(trial: Trial, objectives: Sequence[Metric], up_to_epoch: float = math.inf) -> tuple[float, ...]:
    """`objective_values` as losses: lower is better in each."""
    values = objective_values(trial, objectives, up_to_epoch)
    return tuple(objective.loss(value) for objective, value in zip(objectives, values, strict=True))
