"""Gives a trial with costly epochs a comparison by epochs, beside the one at equal times."""

import math

from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import Trial, TrialState


def slow_trials_to_extend(ranking: Ranking, slow_epoch_ratio: float) -> tuple[list[Trial], list[Trial]]:
    """Finds trials that are behind at equal time only because their epochs cost so much more than the leader's.

    A short rung is hard on such a trial, a pretrained network for one. If an epoch costs it k times as much, it gets
    more training for as long as it beats the score that the leader had after √k times as many epochs.

    Returns the best paused trial that passes this test. It also returns the best of all slow trials if that one cannot
    be judged yet, because the leader has no result so early. Each list has one trial at most.
    """
    # Beside a probe, whose epoch is of another kind, `can_catch_up` decides.
    if not ranking.scored or any(trial.is_single_pass for trial in ranking.scored):
        return [], []
    (leader, *others), metric = ranking.scored, ranking.metric
    costs = ((t, (t.training_seconds / t.epochs_done) / (leader.training_seconds / leader.epochs_done)) for t in others)
    slow = [(trial, math.sqrt(cost) * trial.epochs_done) for trial, cost in costs if cost >= slow_epoch_ratio]
    paused = ((trial, epochs) for trial, epochs in slow if trial.state is TrialState.PAUSED)
    passing = [trial for trial, epochs in paused if metric.trial_loss(trial) < _loss_after(leader, epochs, metric)]
    return passing[:1], [trial for trial, epochs in slow[:1] if 2 * epochs < leader.history[0].epoch]


def _loss_after(trial: Trial, epochs: float, metric: Metric) -> float:
    """The trial's best loss up to its first result with at least this many epochs."""
    reached = next((result.epoch for result in trial.history if result.epoch >= epochs), math.inf)
    return min(metric.loss(result.metrics[metric.name]) for result in trial.history if result.epoch <= reached)
