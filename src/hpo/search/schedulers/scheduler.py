"""The scheduler: says what a free worker should do next, given the trials so far."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hpo.config.settings import Settings
from hpo.config.space import Point, Space
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState, full_length
from hpo.search.samplers.searcher import Searcher
from hpo.search.schedulers import auto_epochs
from hpo.search.schedulers.decisions import Continue, Decision, Evaluate, Start
from hpo.search.schedulers.rungs import RungCache, Rungs, TimeHalvingPolicy, policy_for
from hpo.search.schedulers.time_budget import TimeLeft, confirmation_seconds, divide_time, test_seconds
from hpo.storage.records import WarmStartTrial

_FIRST_JOB_OF_BUDGET = 1 / 8
"""Under a time budget, a fixed-length trial that has not reached its first rung after this fraction of it is paused."""
_LONGEST_AUTO_JOB_SECONDS = 600
"""Late rungs are hours apart, and meanwhile another trial may have reached the target or taken the lead."""
_SLOW_TEST_SECONDS = 2


class Scheduler:
    """All its state follows from the trials, so a restarted sweep decides as the process before it would have."""

    def __init__(
        self,
        settings: Settings,
        space: Space,
        warm_start_trials: Sequence[WarmStartTrial] = (),
        *,
        has_test_split: bool = True,
    ) -> None:
        self.settings, self._has_test_split = settings, has_test_split
        self.metric = settings.objectives[0]
        self.policy = policy_for(settings, space)
        self._cache = RungCache(self.policy, settings.objectives)
        self.searcher = Searcher(settings, space, warm_start_trials)

    def decide(
        self, trials: Sequence[Trial], *, seconds_left: float | None = None, workers: int = 1
    ) -> Decision | None:
        """None means "wait" while trials are running, and "finished" when none is."""
        ranking = self.settings.rank(trials)
        time = None if seconds_left is None else self._time_left(ranking, seconds_left, workers)
        if time is not None and (overdue := self._test_that_cannot_wait(ranking, time)):
            return overdue
        searching = self._search(ranking, time, workers)
        if searching or any(t.state is TrialState.RUNNING and t.replica_of is None for t in trials):
            return searching
        if confirming := _confirm(ranking, time):
            return confirming
        if not self._has_test_split or ranking.winner is None or any(t.state is TrialState.RUNNING for t in trials):
            return None
        replicas = ranking.replicas(ranking.winner) if ranking.confirmed else []
        tested = (ranking.winner, *(replica for replica in replicas if replica.state is TrialState.COMPLETED))
        untested = (trial for trial in tested if trial.test is None)
        return next((Evaluate(trial.number) for trial in untested), None)

    def should_continue(self, trials: Sequence[Trial], trial: Trial) -> bool:
        """Whether a trial that has reached a rung with no checkpoint to pause at goes on, or is stopped for good."""
        # A function that saves every few epochs may run on to its next checkpoint, and is paused there.
        interval = min(filter(None, map(_checkpoint_interval, trials)), default=0)
        if trial.epochs_done - trial.checkpoint_epoch < interval:
            return True
        rungs = self._rungs(trials)
        achiever = self._target_achiever(rungs)
        return rungs.survives(trial) if achiever is None else achiever.number == trial.number

    def evictions(self, trials: Sequence[Trial]) -> list[Trial]:
        """The paused trials beyond `max_paused`: first those outside the space, then those furthest from promotion.

        The trial with the best score so far is never among them.
        """
        # An interrupted trial counts as running, or else a kill would change the search.
        paused = [
            t
            for t in trials
            if t.state is TrialState.PAUSED and t.history and not (t.is_short_of_target and t.in_space)
        ]
        if len(paused) <= self.settings.search.max_paused:
            return []
        rungs, best = self._rungs(trials), next(iter(self.settings.rank(trials).scored), None)
        # The leaders of an `auto` sweep get the workers at the end, however far they are from promotion.
        percentiles = rungs.percentiles() if isinstance(self.policy, TimeHalvingPolicy) else {}
        paused.sort(
            key=lambda t: (
                not t.in_space,
                t is not best,
                percentiles.get(t.number, 1.0),
                rungs.promotion_distance(t),
                -rungs.position(t).rung,
                self.metric.trial_loss(t),
            )
        )
        return paused[self.settings.search.max_paused :]

    def _rungs(self, trials: Sequence[Trial]) -> Rungs:
        # A Pareto search wants slow and quick models alike, and rungs of equal time have weighed the cost already.
        is_timed = self.settings.budget.time is not None and not isinstance(self.policy, TimeHalvingPolicy)
        weigh_cost = is_timed and len(self.settings.objectives) == 1
        return Rungs([t for t in trials if t.in_space and t.uses_budget], self._cache, weigh_cost=weigh_cost)

    def _time_left(self, ranking: Ranking, seconds_left: float, workers: int) -> TimeLeft:
        assert self.settings.budget.time is not None
        confirming = confirmation_seconds(ranking, workers)
        if not isinstance(self.policy, TimeHalvingPolicy):
            confirming = min(confirming, self.settings.budget.time / 2)
        for_training = seconds_left - test_seconds(ranking) - confirming
        spent = sum(trial.seconds for trial in ranking.trials) / workers
        return TimeLeft(seconds_left, for_training, usable=max(0, for_training) + spent)

    def _test_that_cannot_wait(self, ranking: Ranking, time: TimeLeft) -> Evaluate | None:
        """A slow trial that takes the lead late is tested at once, since the running jobs left no time for that."""
        winner = ranking.winner
        if winner is None or winner.state is TrialState.RUNNING or winner.test or not self._has_test_split:
            return None
        is_due = not replace(time, for_training=time.seconds).has_room_for(winner)
        return Evaluate(winner.number) if is_due and winner.timings.test > _SLOW_TEST_SECONDS else None

    def _search(self, ranking: Ranking, time: TimeLeft | None, workers: int) -> Start | Continue | None:
        rungs = self._rungs(ranking.trials)
        if achiever := self._target_achiever(rungs):
            goes_on = achiever.state is TrialState.PAUSED and not achiever.has_auto_epochs
            has_room = time is None or replace(time, for_training=time.seconds).has_room_for(achiever)
            return Continue(achiever.number, achiever.epochs) if goes_on and has_room else None
        if time is None:
            return self._explore(ranking, rungs, None)
        if isinstance(self.policy, TimeHalvingPolicy):
            return self._search_auto_epochs(ranking, rungs, time, workers, self.policy)
        decision = self._search_fixed_epochs(ranking, rungs, time)
        if decision is not None and decision.pause_after is None and ranking.finalists:
            return replace(decision, pause_after=time.for_training)  # The rest of the time is the confirmation's.
        return decision

    def _search_fixed_epochs(self, ranking: Ranking, rungs: Rungs, time: TimeLeft) -> Start | Continue | None:
        budget = divide_time(rungs, self.metric, time)
        if budget.exploring_seconds > 0:
            decision = self._explore(ranking, rungs, time)
            # No time is reserved for finishing a trial of unknown length, nor for one whose job is to finish it.
            if decision is not None and self._pauses_at_a_rung(decision, ranking.trials):
                return replace(decision, pause_after=budget.exploring_seconds)
            return decision
        waiting = (trial for trial in budget.to_finish if trial.state is TrialState.PAUSED and time.has_room_for(trial))
        finishing = next((Continue(trial.number, trial.epochs) for trial in waiting), None)
        return finishing or self._explore(ranking, rungs, time)

    def _search_auto_epochs(
        self, ranking: Ranking, rungs: Rungs, time: TimeLeft, workers: int, policy: TimeHalvingPolicy
    ) -> Start | Continue | None:
        suggest = partial(self._suggest, ranking, rungs)
        has_points = self.searcher.has_points_to_evaluate(ranking.trials)
        decision = auto_epochs.decide(ranking, rungs, time, workers, policy.first_rung_seconds, suggest, has_points)
        # Each second that a finalist trains for makes its confirmation longer too.
        longest = time.for_training / (1 + ranking.confirm_seeds) if ranking.confirm_top else math.inf
        return decision and replace(decision, pause_after=min(longest, _LONGEST_AUTO_JOB_SECONDS))

    def _pauses_at_a_rung(self, decision: Start | Continue, trials: Sequence[Trial]) -> bool:
        config = decision.point.config if isinstance(decision, Start) else trials[decision.trial].config
        return decision.until_epoch < full_length(config)

    def _suggest(self, ranking: Ranking, rungs: Rungs) -> Point | None:
        limit = self.settings.trial_limit
        has_budget = limit is None or sum(trial.uses_budget for trial in ranking.trials) < limit
        return self.searcher.suggest(ranking.trials, rungs) if has_budget else None

    def _target_achiever(self, rungs: Rungs) -> Trial | None:
        """Of the trials that have reached `budget.target` and could still win, the one nearest to its end."""
        if (target := self.settings.budget.target) is None:
            return None

        def epochs_to_schedule(trial: Trial) -> float:
            if trial.state is TrialState.COMPLETED or trial.target_epoch == trial.epochs:
                return 0
            return trial.epochs - max(trial.target_epoch, trial.epochs_done)

        alive = (trial for trial in rungs.trials if trial.state in (*RESUMABLE, TrialState.COMPLETED))
        good = [trial for trial in alive if self.metric.trial_loss(trial) <= self.metric.loss(target)]
        return min(good, key=epochs_to_schedule, default=None)

    def _explore(self, ranking: Ranking, rungs: Rungs, time: TimeLeft | None) -> Start | Continue | None:
        """In this order: resume an interrupted trial, promote one, start one, or finish the best."""
        first_job_seconds = self._first_job_seconds()
        paused = [t for t in rungs.trials if t.state is TrialState.PAUSED and (time is None or time.has_room_for(t))]
        numbers = {trial.number for trial in paused}

        def promotion(*, no_new_trials: bool) -> Continue | None:
            for trial in rungs.promotable(no_new_trials=no_new_trials):
                seconds = first_job_seconds if rungs.position(trial).rung < 0 and not no_new_trials else None
                if trial.number in numbers and (seconds is None or trial.training_seconds < seconds):
                    return Continue(trial.number, rungs.next_rung_epoch(trial), until_seconds=seconds)
            return None

        if interrupted := next((trial for trial in paused if trial.is_short_of_target), None):
            seconds = first_job_seconds and interrupted.target_seconds
            return Continue(interrupted.number, interrupted.target_epoch, until_seconds=seconds)
        if promoted := promotion(no_new_trials=False):
            return promoted
        if (time is None or time.has_room_for_a_new_trial(rungs.trials)) and (point := self._suggest(ranking, rungs)):
            first_rung = self.policy.rung_epochs(full_length(point.config))[0]
            return Start(point, first_rung, until_seconds=first_job_seconds if first_rung < math.inf else None)
        if promoted := promotion(no_new_trials=True):
            return promoted
        if not paused or any(trial.state is TrialState.RUNNING for trial in rungs.trials):
            return None
        # The sweep ends with its leader trained in full, and with as many finalists as it is to confirm.
        best = next(trial for trial in ranking.leaderboard if trial.number in numbers)
        if best is ranking.leaderboard[0] or len(ranking.completed) < max(1, ranking.confirm_top):
            return Continue(best.number, best.epochs)
        # A paused trial that already extends the Pareto front is trained in full, so that it can join the front.
        extending = ranking.undominated([*ranking.undominated(ranking.completed), *paused]) if ranking.is_pareto else []
        return next((Continue(t.number, t.epochs) for t in extending if t.state is TrialState.PAUSED), None)

    def _first_job_seconds(self) -> float | None:
        if self.settings.budget.time is None or self.settings.search.early_stopping == "none":
            return None
        return _FIRST_JOB_OF_BUDGET * self.settings.budget.time


def _checkpoint_interval(trial: Trial) -> float:
    """The epochs up to the trial's first checkpoint. 0 if it has none, or only the one that ends its training."""
    # Such a one comes with the last result, or with the last before the one that the function returns.
    before_the_end = trial.history[:-2] if trial.state is TrialState.COMPLETED else trial.history
    return next((result.epoch for result in before_the_end if result.state), 0)


def _confirm(ranking: Ranking, time: TimeLeft | None) -> Start | Continue | None:
    """The next job that retrains a finalist on a fresh seed."""
    if time is not None:
        time = replace(time, for_training=time.seconds - test_seconds(ranking))
    for finalist in (trial for trial in ranking.finalists if time is None or time.has_room_for(trial)):
        replicas = ranking.replicas(finalist)
        epochs = finalist.epochs_done if finalist.has_auto_epochs else finalist.epochs
        if interrupted := next((replica for replica in replicas if replica.state is TrialState.PAUSED), None):
            return Continue(interrupted.number, epochs)
        if len(replicas) < ranking.confirm_seeds:
            point = Point(dict(finalist.params), dict(finalist.config))
            return Start(point, epochs, replica_of=finalist.number)
    return None
