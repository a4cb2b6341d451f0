"""Whether a paused trial could still pass a finished one, by an optimistic reading of its own learning curve.

The odds of a right answer, which are the accuracy beyond chance over the error, grow with a power of the training time.
That power falls as a trial levels off, so a trial seldom does better than if it kept its latest power.
"""

import math
from collections.abc import Sequence

from hpo.core.metric import Metric
from hpo.core.trial import Result, Trial, TrialState
from hpo.search.schedulers.time_budget import TimeLeft


def can_catch_up(trial: Trial, leader: Trial, metric: Metric, time: TimeLeft, chance: float) -> bool:
    """`chance` is the score of guessing.

    True also where nothing can be said: while the leader is unfinished, without scores between 0 and 1, or with one
    result, which comes just after the warm-up and may be anything.
    """
    if leader.state is not TrialState.COMPLETED or len(trial.history) < 2:
        return True
    earlier = [result for result in trial.history if 2 * result.epoch <= trial.epochs_done] or trial.history[:1]
    scores = [_accuracy_of(history, metric) for history in (leader.history, trial.history, earlier)]
    if not all(0 <= score <= 1 for score in scores):
        return True
    to_beat, now, before = (math.log((max(0, score - chance) + 1e-3) / (1 - score + 1e-3)) for score in scores)
    power = (now - before) / math.log(trial.epochs_done / earlier[-1].epoch)
    reachable = now + power * math.log1p(max(0, time.for_training) / trial.training_seconds)
    return reachable > to_beat


def _accuracy_of(history: Sequence[Result], metric: Metric) -> float:
    """The best result's value of the metric. Accuracy stands in for a loss, which has no perfect value of 1."""
    best = metric.best_result(history)
    return float(best.metrics.get(metric.name if metric.maximize else "val_accuracy", math.nan)) if best else math.nan
