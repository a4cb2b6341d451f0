"""The scheduler for `epochs: auto`: divides a time budget between trying more trials and training the best for longer.

Rungs are seconds of training, each twice the one before. The sweep file's `points_to_evaluate` are started first. While
there is time to explore, a third of the trials at each rung go on to the next, and any other free worker starts a new
trial. Then the best trials get the workers. A trial that cannot catch up with a finished leader gets no more time, and
time that no trial can use is given back.
"""

import math
from dataclasses import replace

from hpo.core.auto_epochs import next_rung_seconds, solved_accuracy
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.rungs import Rungs, TimeHalvingPolicy
from hpo.search.schedulers.base import BaseScheduler
from hpo.search.schedulers.catching_up import can_catch_up
from hpo.search.schedulers.decisions import Continue, Start
from hpo.search.schedulers.slow_trials import slow_trials_to_extend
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
        # In a Pareto search, a trial that is behind may still be on the front.
        leader = None if ranking.is_pareto else ranking.leader
        if leader and solved_accuracy(leader):
            return None
        decision: Start | Continue | None = None
        if self.searcher.has_points_to_evaluate(ranking.trials):
            decision = self._start(ranking, rungs, time)
        elif time.for_training > self.policy.leaders_fraction * time.usable:
            decision = self._explore(ranking, rungs, time)
        decision = decision or self._lead(ranking, rungs, time, workers)
        # A new trial would need about as long as the leader has had.
        has_time_for_a_rival = leader is None or leader.training_seconds < time.for_training
        return self._start(ranking, rungs, time) if decision is None and has_time_for_a_rival else decision

    def _explore(self, ranking: Ranking, rungs: Rungs, time: TimeLeft) -> Start | Continue | None:
        """In this order: resume an interrupted trial, promote one, or start one."""
        contenders = self._contenders(ranking, rungs, time)
        interrupted = (trial for trial in contenders.values() if trial.is_short_of_target)
        slow_but_ahead, slow_and_untested = slow_trials_to_extend(ranking, self.policy.slow_epoch_ratio)
        for trial in (*interrupted, *rungs.promotable(no_new_trials=False), *slow_but_ahead, *slow_and_untested):
            if trial.number in contenders:
                return self._extend(trial)
        if started := self._start(ranking, rungs, time):
            return started
        # No rival is going to arrive, so the halving goes on among the trials that there are.
        return next((self._extend(t) for t in rungs.promotable(no_new_trials=True) if t.number in contenders), None)

    def _lead(self, ranking: Ranking, rungs: Rungs, time: TimeLeft, workers: int) -> Continue | None:
        """Extends the trial that ranks best at its rungs."""
        contenders, percentiles = self._contenders(ranking, rungs, time), rungs.percentiles()
        slow_but_ahead, _ = slow_trials_to_extend(ranking, self.policy.slow_epoch_ratio)
        percentiles |= {trial.number: 0.0 for trial in slow_but_ahead}
        # With several workers, one stays with the best trial so far, whatever the ranks of shorter trials promise.
        best_so_far = next((trial for trial in ranking.scored if trial.state in RESUMABLE), None)
        if workers > 1 and best_so_far and best_so_far.number in contenders:
            return self._extend(best_so_far)
        best = min(contenders.values(), key=lambda trial: percentiles.get(trial.number, 1.0), default=None)
        return self._extend(best) if best else None

    def _contenders(self, ranking: Ranking, rungs: Rungs, time: TimeLeft) -> dict[int, Trial]:
        """The paused trials on which time may be spent, by number."""
        leader = None if ranking.is_pareto or not self.policy.drops_trials_out_of_reach else ranking.leader
        paused = (trial for trial in rungs.trials if trial.state is TrialState.PAUSED and time.has_room_for(trial))
        return {t.number: t for t in paused if not leader or can_catch_up(t, leader, ranking.metric, time, self.chance)}

    def _start(self, ranking: Ranking, rungs: Rungs, time: TimeLeft) -> Start | None:
        seconds = self.halving.first_rung_seconds
        if self.searcher.has_points_to_evaluate(ranking.trials):
            shortest = self.policy.listed_job_factor * math.sqrt(self.settings.budget.time or 0)
            seconds = seconds and max(seconds, shortest)
        point = self._suggest(ranking, rungs) if time.has_room_for_a_new_trial(rungs.trials) else None
        return None if point is None else Start(point, math.inf, until_seconds=seconds)

    def _extend(self, trial: Trial) -> Continue:
        if self.halving.first_rung_seconds is None:
            return Continue(trial.number, math.inf)
        unreached = trial.target_seconds if trial.is_short_of_target else None
        return Continue(trial.number, math.inf, until_seconds=unreached or next_rung_seconds(trial.training_seconds))
