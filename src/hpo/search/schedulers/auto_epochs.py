"""The scheduler for `epochs: auto`: divides a time budget between trying more trials and training the best for longer.

Rungs are seconds of training, each twice the one before. While there is time to explore, a third of the trials at each
rung go on to the next, and any other free worker starts a new trial. Then the best trials get the workers.

The sweep file's `points_to_evaluate` are started before all that. Where there are linear probes, trials are too unlike
to be judged at equal times. So the listed trial or probe with the best forecast goes first, and a trial whose forecast
is behind the leader's score stays paused.
"""

import math
from dataclasses import replace

from hpo.core.auto_epochs import next_rung_seconds, solved_accuracy
from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.schedulers.base import BaseScheduler
from hpo.search.schedulers.decisions import Continue, Start
from hpo.search.schedulers.forecast import error, final_error
from hpo.search.schedulers.linear_probes import most_promising
from hpo.search.schedulers.rungs import Rungs, TimeHalvingPolicy
from hpo.search.schedulers.time_budget import TimeLeft


class AutoEpochsScheduler(BaseScheduler):
    halving: TimeHalvingPolicy

    def describe(self, epochs: float) -> str:
        if self.halving.first_rung_seconds is None:
            return "each trial trains until it stops improving"
        rungs = ", ".join(f"{self.halving.first_rung_seconds * 2**doublings:g}s" for doublings in range(3))
        return f"only the best go on after {rungs}... of training, until they stop improving or time is up"

    def _eviction_ranks(self, rungs: Rungs) -> dict[int, float]:
        return rungs.percentiles()  # The leaders get the workers at the end, however far they are from promotion.

    def _search(self, ranking: Ranking, rungs: Rungs, time: TimeLeft | None, workers: int) -> Start | Continue | None:
        assert time is not None, "`epochs: auto` has a time budget."
        decision = self._next_job(ranking, rungs, time, workers)
        # Each second that a finalist trains for makes its confirmation longer too.
        longest = time.for_training / (1 + ranking.confirm_seeds) if ranking.confirm_top else math.inf
        return decision and replace(decision, pause_after=min(longest, self.policy.longest_job_seconds))

    def _next_job(self, ranking: Ranking, rungs: Rungs, time: TimeLeft, workers: int) -> Start | Continue | None:
        first_rung_seconds = self.halving.first_rung_seconds

        def start() -> Start | None:
            point = self._suggest(ranking, rungs) if time.has_room_for_a_new_trial(rungs.trials) else None
            return None if point is None else Start(point, math.inf, until_seconds=first_rung_seconds)

        def extend(trial: Trial) -> Continue:
            if first_rung_seconds is None:
                return Continue(trial.number, math.inf)
            target = trial.target_seconds if trial.is_short_of_target else next_rung_seconds(trial.training_seconds)
            return Continue(trial.number, math.inf, until_seconds=target or next_rung_seconds(trial.training_seconds))

        paused = {t.number: t for t in rungs.trials if t.state is TrialState.PAUSED and time.has_room_for(t)}
        improving = next((trial for trial in ranking.scored if trial.state in RESUMABLE), None)

        if self.searcher.has_points_to_evaluate(ranking.trials) and (started := start()):
            return started
        if ranking.leader and solved_accuracy(ranking.leader) and not ranking.is_pareto:
            return None
        promising = most_promising(ranking, time)
        if promising and (favourite := self._favourite(ranking, promising, time)).number in paused:
            return extend(favourite)
        for trial in _hopeless(ranking, time) if promising else ():
            paused.pop(trial.number, None)
        beaten_probes = {number for number, trial in paused.items() if trial.is_single_pass and trial is not promising}

        slow_but_ahead, slow_and_untested = _slow_trials_to_extend(ranking, self.policy.slow_epoch_ratio)
        if time.for_training > self._seconds_for_leaders(ranking, time):
            interrupted = (trial for trial in paused.values() if trial.is_short_of_target)
            for trial in (*interrupted, *rungs.promotable(no_new_trials=False), *slow_but_ahead, *slow_and_untested):
                if trial.number in paused.keys() - beaten_probes:
                    return extend(trial)
            if started := start():
                return started
            # No rival is going to arrive, so the halving goes on among the trials that there are.
            for trial in rungs.promotable(no_new_trials=True):
                if trial.number in paused.keys() - beaten_probes:
                    return extend(trial)

        percentiles = rungs.percentiles() | {trial.number: 0.0 for trial in slow_but_ahead}

        def priority(trial: Trial) -> tuple[bool, bool, float]:
            # With several workers, one stays with the best trial so far, whatever the ranks of shorter trials promise.
            keeps_a_worker = trial is improving and workers > 1
            return trial.number in beaten_probes, not keeps_a_worker, percentiles.get(trial.number, 1.0)

        return extend(min(paused.values(), key=priority)) if paused else start()

    def _favourite(self, ranking: Ranking, probe: Trial, time: TimeLeft) -> Trial:
        """Sampled trials are left to the halving, since each would look like a winner until it had used much time."""
        seconds_to_finish = probe.training_seconds * (1 / probe.epochs_done - 1)
        if probe is ranking.leader and 0 < seconds_to_finish <= self.policy.quick_probe_fraction * time.for_training:
            return probe
        listed = [trial for trial in ranking.scored if not trial.is_single_pass and self.searcher.is_listed(trial)]
        return min((probe, *listed), key=lambda trial: final_error(trial, ranking.metric, time))

    def _seconds_for_leaders(self, ranking: Ranking, time: TimeLeft) -> float:
        best = ranking.leader
        if best is None:
            return 0.0
        seconds = self.policy.leaders_fraction * time.usable
        has_plateaued = best.state is TrialState.COMPLETED
        return (
            min(seconds, self.policy.leaders_time_after_plateau * best.training_seconds) if has_plateaued else seconds
        )


def _hopeless(ranking: Ranking, time: TimeLeft) -> list[Trial]:
    """The trained trials that are not forecast to catch up. In a Pareto search, they may still be on the front."""
    (leader, *others), metric = ranking.scored, ranking.metric
    trained = (trial for trial in others if not (trial.is_single_pass or ranking.is_pareto))
    return [trial for trial in trained if final_error(trial, metric, time) > error(leader, metric)]


def _slow_trials_to_extend(ranking: Ranking, slow_epoch_ratio: float) -> tuple[list[Trial], list[Trial]]:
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
    slow = [(trial, math.sqrt(cost) * trial.epochs_done) for trial, cost in costs if cost >= slow_epoch_ratio]
    paused = ((trial, epochs) for trial, epochs in slow if trial.state is TrialState.PAUSED)
    passing = [trial for trial, epochs in paused if metric.trial_loss(trial) < _loss_after(leader, epochs, metric)]
    return passing[:1], [trial for trial, epochs in slow[:1] if 2 * epochs < leader.history[0].epoch]


def _loss_after(trial: Trial, epochs: float, metric: Metric) -> float:
    """The trial's best loss up to its first result with at least this many epochs."""
    reached = next((result.epoch for result in trial.history if result.epoch >= epochs), math.inf)
    return min(metric.loss(result.metrics[metric.name]) for result in trial.history if result.epoch <= reached)
