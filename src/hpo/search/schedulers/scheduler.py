"""The scheduler: says what a free worker should do next, given the trials so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpo.config.settings import Settings
from hpo.config.space import Point, Space
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState, full_length
from hpo.search.samplers.searcher import Searcher
from hpo.search.schedulers.rungs import HALVING_POLICIES, RungCache, Rungs, full_seconds
from hpo.search.schedulers.time_budget import SAFETY_MARGIN, divide_time
from hpo.storage.records import WarmStartTrial


@dataclass(frozen=True)
class Start:
    """Start a new trial, and train it up to `until_epoch`."""

    point: Point
    until_epoch: float
    replica_of: int | None = None
    seconds: float | None = None
    """After this long, the job is to end at its next checkpoint."""


@dataclass(frozen=True)
class Continue:
    """Train a paused trial up to `until_epoch`."""

    trial: int
    until_epoch: float
    seconds: float | None = None


@dataclass(frozen=True)
class Evaluate:
    """Score a trial's best weights on the test split."""

    trial: int


Decision = Start | Continue | Evaluate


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
        self.policy = HALVING_POLICIES[settings.search.early_stopping]
        self._cache = RungCache(self.policy, settings.objectives)
        self.searcher = Searcher(settings, space, warm_start_trials)

    def decide(
        self, trials: Sequence[Trial], *, seconds_left: float | None = None, workers: int = 1
    ) -> Decision | None:
        """None means "wait" while trials are running, and "finished" when none is."""
        ranking = self.settings.rank(trials)
        searching = self._search(ranking, seconds_left, workers)
        if searching or any(t.state is TrialState.RUNNING and t.replica_of is None for t in trials):
            return searching
        if (seconds_left is None or seconds_left > 0) and (confirming := _confirm(ranking)):
            return replace(confirming, seconds=seconds_left)
        if not self._has_test_split or ranking.winner is None or any(t.state is TrialState.RUNNING for t in trials):
            return None
        replicas = ranking.replicas(ranking.winner) if ranking.confirmed else []
        untested = (t for t in (ranking.winner, *replicas) if t.state is TrialState.COMPLETED and t.test is None)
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
        """The paused trials beyond `max_paused`: first those outside the space, then those furthest from promotion."""
        # An interrupted trial counts as running, or else a kill would change the search.
        paused = [
            t
            for t in trials
            if t.state is TrialState.PAUSED and t.history and (t.epochs_done >= t.target_epoch or not t.in_space)
        ]
        if len(paused) <= self.settings.search.max_paused:
            return []
        rungs = self._rungs(trials)
        paused.sort(
            key=lambda t: (
                not t.in_space,
                rungs.promotion_distance(t),
                -rungs.position(t).rung,
                self.metric.trial_loss(t),
            )
        )
        return paused[self.settings.search.max_paused :]

    def _rungs(self, trials: Sequence[Trial]) -> Rungs:
        # A Pareto search wants slow and quick models alike, so it ignores their cost.
        weigh_cost = self.settings.budget.time is not None and len(self.settings.objectives) == 1
        return Rungs([t for t in trials if t.in_space and t.uses_budget], self._cache, weigh_cost=weigh_cost)

    def _search(self, ranking: Ranking, seconds_left: float | None, workers: int) -> Start | Continue | None:
        rungs = self._rungs(ranking.trials)
        if achiever := self._target_achiever(rungs):
            if achiever.state is TrialState.PAUSED and (seconds_left is None or seconds_left > 0):
                return Continue(achiever.number, achiever.epochs, seconds_left)
            return None
        if seconds_left is None:
            return self._explore(ranking, rungs)
        seconds_left -= self._confirmation_seconds(ranking, workers)
        if seconds_left <= 0 and any(t.history or t.state is TrialState.RUNNING for t in rungs.trials):
            return None
        budget = divide_time(rungs, self.metric, seconds_left)
        if budget.exploring_seconds > 0 or seconds_left <= 0:
            decision = self._explore(ranking, rungs)
            if decision is None:
                return None
            # No time is reserved for finishing a trial of unknown length, so its one job may use all that is left.
            seconds = seconds_left if decision.until_epoch == math.inf else budget.exploring_seconds
            return replace(decision, seconds=seconds)
        waiting = (trial for trial in budget.to_finish if trial.state is TrialState.PAUSED)
        return next((Continue(trial.number, trial.epochs, seconds_left) for trial in waiting), None)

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

    def _explore(self, ranking: Ranking, rungs: Rungs) -> Start | Continue | None:
        """In this order: resume an interrupted trial, promote one, start one, or finish the best."""
        paused = [trial for trial in rungs.trials if trial.state is TrialState.PAUSED]
        if interrupted := next((trial for trial in paused if trial.epochs_done < trial.target_epoch), None):
            return Continue(interrupted.number, interrupted.target_epoch)
        if promoted := next(rungs.promotable(no_new_trials=False), None):
            return Continue(promoted.number, rungs.next_rung_epoch(promoted))
        limit = self.settings.trial_limit
        has_budget = limit is None or sum(trial.uses_budget for trial in ranking.trials) < limit
        if has_budget and (point := self.searcher.suggest(ranking.trials, rungs)):
            return Start(point, self.policy.rung_epochs(full_length(point.config))[0])
        if promoted := next(rungs.promotable(no_new_trials=True), None):
            return Continue(promoted.number, rungs.next_rung_epoch(promoted))
        if not paused or any(trial.state is TrialState.RUNNING for trial in rungs.trials):
            return None
        # The sweep ends with its leader trained in full, and with as many finalists as it is to confirm.
        best = next(trial for trial in ranking.leaderboard if trial.in_space and trial.state is TrialState.PAUSED)
        if best is ranking.leaderboard[0] or len(ranking.completed) < max(1, ranking.confirm_top):
            return Continue(best.number, best.epochs)
        # A paused trial that already extends the Pareto front is trained in full, so that it can join the front.
        extending = ranking.undominated([*ranking.front, *paused]) if ranking.is_pareto else []
        return next((Continue(t.number, t.epochs) for t in extending if t.state is TrialState.PAUSED), None)

    def _confirmation_seconds(self, ranking: Ranking, workers: int) -> float:
        """The time to set aside for confirmation, up to half of the budget."""
        if not ranking.confirm_top or ranking.leader is None or self.settings.budget.time is None:
            return 0
        rounds = math.ceil(ranking.confirm_top * ranking.confirm_seeds / workers)
        return min(SAFETY_MARGIN * rounds * (full_seconds(ranking.leader) or 0), self.settings.budget.time / 2)


def _checkpoint_interval(trial: Trial) -> float:
    """The epochs up to the trial's first checkpoint. 0 if it has none, or only the one that ends its training."""
    # Such a one comes with the last result, or with the last before the one that the function returns.
    before_the_end = trial.history[:-2] if trial.state is TrialState.COMPLETED else trial.history
    return next((result.epoch for result in before_the_end if result.state), 0)


def _confirm(ranking: Ranking) -> Start | Continue | None:
    """The next job that retrains a finalist on a fresh seed."""
    for finalist in ranking.finalists:
        replicas = ranking.replicas(finalist)
        if interrupted := next((replica for replica in replicas if replica.state is TrialState.PAUSED), None):
            return Continue(interrupted.number, interrupted.epochs)
        if len(replicas) < ranking.confirm_seeds:
            point = Point(dict(finalist.params), dict(finalist.config))
            return Start(point, finalist.epochs, replica_of=finalist.number)
    return None
