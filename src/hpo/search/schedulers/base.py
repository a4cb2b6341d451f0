"""What both schedulers share: the order of searching, confirming and testing, and the limit on paused trials."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from hpo.config.settings import Settings
from hpo.config.space import Point
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.policy import SchedulerPolicy
from hpo.search.rungs import HalvingPolicy, RungCache, Rungs
from hpo.search.samplers.searcher import Searcher
from hpo.search.schedulers.decisions import Continue, Decision, Evaluate, Start
from hpo.search.schedulers.time_budget import TimeLeft, confirmation_seconds, test_seconds


class BaseScheduler(ABC):
    """Says what a free worker should do next.

    All its state follows from the trials, so a restarted sweep decides as the process before it would have.
    """

    def __init__(
        self,
        settings: Settings,
        searcher: Searcher,
        halving: HalvingPolicy,
        policy: SchedulerPolicy,
        *,
        has_test_split: bool,
        chance: float,
    ) -> None:
        """`chance` is the accuracy of guessing, or 0 if that is unknown."""
        self.settings, self.searcher, self.halving, self.policy = settings, searcher, halving, policy
        self.metric, self._has_test_split, self.chance = settings.objectives[0], has_test_split, chance
        self._cache = RungCache(halving, settings.objectives)

    @abstractmethod
    def describe(self, epochs: float) -> str:
        """How trials of this length are stopped early, in a few words."""

    @abstractmethod
    def _search(self, ranking: Ranking, rungs: Rungs, time: TimeLeft | None, workers: int) -> Start | Continue | None:
        """The next training job of the search. `time` is None without a time budget."""

    def _weighs_cost(self) -> bool:
        """Whether a slow trial has to rank higher to be promoted."""
        return False

    def _longest_confirmation_seconds(self) -> float:
        return math.inf

    def _eviction_ranks(self, rungs: Rungs) -> dict[int, float]:
        """By trial, from 0 to 1. A lower rank keeps its state before the nearness to a promotion counts."""
        return {}

    def decide(
        self, trials: Sequence[Trial], *, seconds_left: float | None = None, workers: int = 1
    ) -> Decision | None:
        """None means "wait" while trials are running, and "finished" when none is."""
        ranking = self.settings.rank(trials)
        time = None if seconds_left is None else self._time_left(ranking, seconds_left, workers)
        if time is not None and (overdue := self._test_that_cannot_wait(ranking, time)):
            return overdue
        for trial in (each for each in trials if each.added and each.state is TrialState.PAUSED):
            if trial.is_short_of_target and (time is None or time.has_room_for(trial)):
                return Continue(trial.number, trial.target_epoch, until_seconds=trial.target_seconds)
        rungs = self._rungs(trials)
        achiever = self._target_achiever(rungs)
        searching = _finish(achiever, time) if achiever else self._search(ranking, rungs, time, workers)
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
        ranks = self._eviction_ranks(rungs)
        paused.sort(
            key=lambda t: (
                not t.in_space,
                t is not best,
                ranks.get(t.number, 1.0),
                rungs.promotion_distance(t),
                -rungs.position(t).rung,
                self.metric.trial_loss(t),
            )
        )
        return paused[self.settings.search.max_paused :]

    def _rungs(self, trials: Sequence[Trial]) -> Rungs:
        searched = [trial for trial in trials if trial.in_space and trial.uses_budget]
        if any(trial.sets_own_length for trial in searched):
            length = next((trial.epochs_done for trial in searched if trial.sets_own_length and trial.done), math.inf)
            if length != self.halving.measured_length:
                self.halving = replace(self.halving, measured_length=length)
                self._cache = RungCache(self.halving, self.settings.objectives)
        return Rungs(searched, self._cache, weigh_cost=self._weighs_cost())

    def _time_left(self, ranking: Ranking, seconds_left: float, workers: int) -> TimeLeft:
        confirming = min(confirmation_seconds(ranking, workers, self.policy), self._longest_confirmation_seconds())
        for_training = seconds_left - test_seconds(ranking) - confirming
        spent = sum(trial.seconds for trial in ranking.trials) / workers
        return TimeLeft(seconds_left, for_training, max(0, for_training) + spent, self.policy)

    def _test_that_cannot_wait(self, ranking: Ranking, time: TimeLeft) -> Evaluate | None:
        """A slow trial that takes the lead late is tested at once, since the running jobs left no time for that."""
        winner = ranking.winner
        if winner is None or winner.state is TrialState.RUNNING or winner.test or not self._has_test_split:
            return None
        is_due = not replace(time, for_training=time.seconds).has_room_for(winner)
        return Evaluate(winner.number) if is_due and winner.timings.test > self.policy.slow_test_seconds else None

    def _suggest(self, ranking: Ranking, rungs: Rungs) -> Point | None:
        return self.searcher.suggest(ranking.trials, rungs) if self._trials_left(ranking) else None

    def _trials_left(self, ranking: Ranking) -> float:
        limit = math.inf if self.settings.trial_limit is None else self.settings.trial_limit
        return max(0, limit - sum(trial.uses_budget and not trial.added for trial in ranking.trials))

    def _target_achiever(self, rungs: Rungs) -> Trial | None:
        """Of the trials that have reached `budget.target` and could still win, the one nearest to its end."""
        if (target := self.settings.budget.target) is None:
            return None

        def epochs_to_schedule(trial: Trial) -> float:
            if trial.state is TrialState.COMPLETED or trial.target_epoch == trial.epochs:
                return 0
            return trial.epochs - max(trial.target_epoch, trial.epochs_done)

        alive = (trial for trial in rungs.trials if trial.state in (*RESUMABLE, TrialState.COMPLETED))
        good = [trial for trial in alive if trial.is_eligible and self.metric.reaches(trial, target)]
        return min(good, key=epochs_to_schedule, default=None)


def _finish(achiever: Trial, time: TimeLeft | None) -> Continue | None:
    """The job that trains a trial in full, once it has reached `budget.target`."""
    goes_on = achiever.state is TrialState.PAUSED and not achiever.has_auto_epochs
    has_room = time is None or replace(time, for_training=time.seconds).has_room_for(achiever)
    return Continue(achiever.number, achiever.epochs) if goes_on and has_room else None


def _checkpoint_interval(trial: Trial) -> float:
    """The epochs up to the trial's first checkpoint. 0 if it has none, or only the one that ends its training."""
    # Such a one comes with the last result, or with the last before the one that the function returns.
    before_the_end = trial.history[:-2] if trial.state is TrialState.COMPLETED else trial.history
    return next((result.epoch for result in before_the_end if result.state), 0)


def _confirm(ranking: Ranking, time: TimeLeft | None) -> Start | Continue | None:
    """The next job that retrains a finalist on a fresh seed and, with cross-validation, on the next fold."""
    if time is not None:
        time = replace(time, for_training=time.seconds - test_seconds(ranking))
    for finalist in (trial for trial in ranking.finalists if time is None or time.has_room_for(trial)):
        replicas = ranking.replicas(finalist)
        epochs = finalist.epochs_done if finalist.has_auto_epochs else finalist.epochs
        if interrupted := next((replica for replica in replicas if replica.state is TrialState.PAUSED), None):
            return Continue(interrupted.number, epochs)
        if len(replicas) < ranking.confirm_seeds:
            point = Point(dict(finalist.params), dict(finalist.config))
            return Start(point, epochs, replica_of=finalist.number, fold=len(replicas) if ranking.folds else None)
    return None
