"""Scheduling for `epochs: auto`: divides a time budget between trying more trials and training the best for longer.

Rungs are seconds of training, each twice the one before. While there is time to explore, a third of the trials at each
rung go on to the next, and any other free worker starts a new trial. Then the best trials get the workers.

Two things go before all that: the sweep file's `points_to_evaluate` and, while a single-pass trial leads, finishing the
most promising trial of that kind.
"""

import math
from collections.abc import Callable

from hpo.config.space import Point
from hpo.core.auto_epochs import next_rung_seconds
from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.schedulers.decisions import Continue, Start
from hpo.search.schedulers.rungs import Rungs
from hpo.search.schedulers.single_pass import most_promising
from hpo.search.schedulers.time_budget import TimeLeft

_CATCH_UP = 0.7
"""A trial is a contender while it can still get this fraction of the training time that the leader can."""
_RESERVE = 0.55
"""The fraction of the time that is kept for the leaders, for as long as the best trial is still improving."""
_RESERVE_AFTER_PLATEAU = 3
"""Once the best trial has plateaued, this many times its training time is enough."""
_MUCH_SLOWER = 4


def decide(
    ranking: Ranking,
    rungs: Rungs,
    time: TimeLeft,
    workers: int,
    first_rung_seconds: float | None,
    suggest: Callable[[], Point | None],
    has_points_to_evaluate: bool,
) -> Start | Continue | None:
    """The next job. `first_rung_seconds` is None without early stopping, and `suggest` gives a new configuration."""

    def start() -> Start | None:
        point = suggest() if time.has_room_for_a_new_trial(rungs.trials) else None
        return None if point is None else Start(point, math.inf, until_seconds=first_rung_seconds)

    def extend(trial: Trial) -> Continue:
        if first_rung_seconds is None:
            return Continue(trial.number, math.inf)
        target = trial.target_seconds if trial.is_short_of_target else next_rung_seconds(trial.training_seconds)
        return Continue(trial.number, math.inf, until_seconds=target or next_rung_seconds(trial.training_seconds))

    paused = {t.number: t for t in rungs.trials if t.state is TrialState.PAUSED and time.has_room_for(t)}
    improving = next((trial for trial in ranking.scored if trial.state in RESUMABLE), None)
    longest = time.for_training + (improving.training_seconds if improving else 0)

    def is_contender(training_seconds: float) -> bool:
        return training_seconds + time.for_training >= _CATCH_UP * longest

    if has_points_to_evaluate and (started := start()):
        return started
    promising = most_promising(ranking, time)
    if promising and promising.number in paused and ranking.scored[0].is_single_pass:
        return extend(promising)
    outdone = {number for number, trial in paused.items() if trial.is_single_pass and trial is not promising}

    quick_learners, unjudged = _slow_trials_to_extend(ranking)
    if is_contender(0) and time.for_training > _reserve(ranking, time):
        interrupted = (trial for trial in paused.values() if trial.is_short_of_target)
        for trial in (*interrupted, *rungs.promotable(no_new_trials=False), *quick_learners, *unjudged):
            if trial.number in paused.keys() - outdone:
                return extend(trial)
        if started := start():
            return started
        # No rival is going to arrive, so the halving goes on among the trials that there are.
        for trial in rungs.promotable(no_new_trials=True):
            if trial.number in paused.keys() - outdone:
                return extend(trial)

    percentiles = rungs.percentiles() | {trial.number: 0.0 for trial in quick_learners}

    def priority(trial: Trial) -> tuple[bool, bool, bool, float]:
        # With several workers, one stays with the best trial so far, whatever the ranks of shorter trials promise.
        keeps_a_worker = trial is improving and workers > 1
        is_behind = not is_contender(trial.training_seconds)
        return trial.number in outdone, not keeps_a_worker, is_behind, percentiles.get(trial.number, 1.0)

    return extend(min(paused.values(), key=priority)) if paused else start()


def _reserve(ranking: Ranking, time: TimeLeft) -> float:
    best = ranking.leader
    if best is None:
        return 0.0
    has_plateaued = best.state is TrialState.COMPLETED
    return min(_RESERVE * time.usable, _RESERVE_AFTER_PLATEAU * best.training_seconds if has_plateaued else math.inf)


def _slow_trials_to_extend(ranking: Ranking) -> tuple[list[Trial], list[Trial]]:
    """Finds trials that are behind at equal time only because their epochs cost so much more than the leader's.

    A short rung is hard on such a trial, a pretrained network for one. If an epoch costs it k times as much, it gets
    more training for as long as it beats the score that the leader had after √k times as many epochs.

    Returns the best paused trial that passes this test. It also returns the best of all slow trials if that one cannot
    be judged yet, because the leader has no result so early. Each list has one trial at most.
    """
    if not ranking.scored:
        return [], []
    (leader, *others), metric = ranking.scored, ranking.metric
    costs = ((t, (t.training_seconds / t.epochs_done) / (leader.training_seconds / leader.epochs_done)) for t in others)
    slow = [(trial, math.sqrt(cost) * trial.epochs_done) for trial, cost in costs if cost >= _MUCH_SLOWER]
    paused = ((trial, epochs) for trial, epochs in slow if trial.state is TrialState.PAUSED)
    passing = [trial for trial, epochs in paused if metric.trial_loss(trial) < _loss_after(leader, epochs, metric)]
    return passing[:1], [trial for trial, epochs in slow[:1] if 2 * epochs < leader.history[0].epoch]


def _loss_after(trial: Trial, epochs: float, metric: Metric) -> float:
    """The trial's best loss up to its first result with at least this many epochs."""
    reached = next((result.epoch for result in trial.history if result.epoch >= epochs), math.inf)
    return min(metric.loss(result.metrics[metric.name]) for result in trial.history if result.epoch <= reached)
