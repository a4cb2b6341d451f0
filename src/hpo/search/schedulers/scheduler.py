"""What the search can ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpo.config.settings import Settings
from hpo.config.space import Point, Space
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.samplers.searcher import Searcher
from hpo.search.schedulers.rungs import HALVING_POLICIES, Rungs, Scorer, rung_epochs
from hpo.search.schedulers.time_budget import epoch_seconds, outlook
from hpo.storage.records import WarmStartTrial


@dataclass(frozen=True)
class Start:
    point: Point
    until_epoch: int
    replica_of: int | None = None
    seconds: float | None = None
    """How long the job may go on beginning epochs."""


@dataclass(frozen=True)
class Continue:
    trial: int
    until_epoch: int
    seconds: float | None = None


@dataclass(frozen=True)
class Evaluate:
    trial: int


Decision = Start | Continue | Evaluate


class Scheduler:
    """Holds no state but caches, so a restart decides exactly as the process before it would have."""

    def __init__(self, settings: Settings, space: Space, lessons: Sequence[WarmStartTrial] = ()) -> None:
        self.settings = settings
        self.metric, *self.costs = settings.objectives
        self.measured = [cost.name for cost in self.costs if cost.name != "num_parameters"]
        """The costs that workers are to measure. They always count parameters."""
        self._schedule = HALVING_POLICIES[settings.search.early_stopping]
        self.shares = self._schedule.shares
        self._scorer = Scorer(self.metric, self.shares)
        self.searcher = Searcher(space, settings.search.sampler, settings.search.seed, lessons)

    def decide(
        self, trials: Sequence[Trial], *, seconds_left: float | None = None, workers: int = 1
    ) -> Decision | None:
        """None means "wait" while trials are running, and "finished" when none is."""
        confirm = self.settings.confirm
        ranking = Ranking(trials, self.metric, *((confirm.top, confirm.seeds) if confirm else (0, 0)), self.costs)
        searching = self._search(ranking, seconds_left, workers)
        if searching or any(t.state is TrialState.RUNNING and t.replica_of is None for t in trials):
            return searching
        if (seconds_left is None or seconds_left > 0) and (confirming := _confirm(ranking)):
            return replace(confirming, seconds=seconds_left)
        if ranking.winner is None or any(trial.state is TrialState.RUNNING for trial in trials):
            return None
        replicas = ranking.replicas(ranking.winner) if ranking.confirmed else []
        untested = (t for t in (ranking.winner, *replicas) if t.state is TrialState.COMPLETED and t.test is None)
        return next((Evaluate(trial.number) for trial in untested), None)

    def evictions(self, trials: Sequence[Trial]) -> list[Trial]:
        """The paused trials beyond `max_paused`: those outside the space, then the furthest behind."""
        # One that was cut short is as good as running: counting it would let a kill change the search.
        paused = [
            t
            for t in trials
            if t.state is TrialState.PAUSED and t.history and (t.epochs_done >= t.target_epoch or not t.in_space)
        ]
        if len(paused) <= self.settings.search.max_paused:
            return []
        ladder = self._ladder(trials)
        paused.sort(
            key=lambda t: (
                not t.in_space,
                ladder.wait(t),
                -ladder.standing(t)[0],
                self.metric.loss(self.metric.score(t)),
            )
        )
        return paused[self.settings.search.max_paused :]

    def _ladder(self, trials: Sequence[Trial]) -> Rungs:
        # A Pareto search is after slow and quick networks alike.
        timed = self.settings.budget.time is not None and not self.costs
        searched = [trial for trial in trials if trial.in_space and trial.uses_budget]
        return Rungs(searched, self._schedule, self._scorer, self.costs, timed=timed)

    def _search(self, ranking: Ranking, seconds_left: float | None, workers: int) -> Start | Continue | None:
        ladder = self._ladder(ranking.trials)
        if achiever := self._achiever(ladder):
            if achiever.state is TrialState.PAUSED and (seconds_left is None or seconds_left > 0):
                return Continue(achiever.number, achiever.epochs, seconds_left)
            return None
        if seconds_left is None:
            return self._explore(ranking, ladder)
        seconds_left -= self._confirmation_seconds(ranking, workers)
        if seconds_left <= 0 and any(t.history or t.state is TrialState.RUNNING for t in ladder.trials):
            return None
        ahead = outlook(ladder, self.metric, seconds_left)
        if ahead.exploring_seconds > 0 or seconds_left <= 0:
            decision = self._explore(ranking, ladder)
            return decision and replace(decision, seconds=ahead.exploring_seconds)
        waiting = (trial for trial in ahead.to_finish if trial.state is TrialState.PAUSED)
        return next((Continue(trial.number, trial.epochs, seconds_left) for trial in waiting), None)

    def _achiever(self, ladder: Rungs) -> Trial | None:
        """Of the trials that have reached the target and could still win, the nearest to its end."""
        if (target := self.settings.budget.target) is None:
            return None
        alive = (trial for trial in ladder.trials if trial.state in (*RESUMABLE, TrialState.COMPLETED))
        good = [trial for trial in alive if self.metric.loss(self.metric.score(trial)) <= self.metric.loss(target)]
        return min(good, key=lambda trial: trial.epochs - max(trial.target_epoch, trial.epochs_done), default=None)

    def _explore(self, ranking: Ranking, ladder: Rungs) -> Start | Continue | None:
        paused = [trial for trial in ladder.trials if trial.state is TrialState.PAUSED]
        if cut_short := next((trial for trial in paused if trial.epochs_done < trial.target_epoch), None):
            return Continue(cut_short.number, cut_short.target_epoch)
        if promoted := next(ladder.promotable(no_new_trials=False), None):
            return Continue(promoted.number, ladder.next_stop(promoted))
        limit = self.settings.trial_limit
        has_budget = limit is None or sum(trial.uses_budget for trial in ranking.trials) < limit
        if has_budget and (point := self.searcher.suggest(ranking.trials, ladder)):
            return Start(point, rung_epochs(self.shares, point.config["epochs"])[0])
        if promoted := next(ladder.promotable(no_new_trials=True), None):
            return Continue(promoted.number, ladder.next_stop(promoted))
        if not paused or any(trial.state is TrialState.RUNNING for trial in ladder.trials):
            return None
        # The sweep ends with its leader trained in full, and with as many finalists as it is to confirm.
        best = next(trial for trial in ranking.leaderboard if trial.in_space and trial.state is TrialState.PAUSED)
        if best is ranking.leaderboard[0] or len(ranking.contenders) < max(1, ranking.confirm_top):
            return Continue(best.number, best.epochs)
        # A paused trial that already extends the front can only improve, so it belongs there.
        hopeful = ranking.undominated([*ranking.front, *paused]) if self.costs else []
        return next((Continue(t.number, t.epochs) for t in hopeful if t.state is TrialState.PAUSED), None)

    def _confirmation_seconds(self, ranking: Ranking, workers: int) -> float:
        """The time to set aside for confirmation, up to half of the budget."""
        if not ranking.confirm_top or ranking.leader is None or self.settings.budget.time is None:
            return 0
        rounds = -(-ranking.confirm_top * ranking.confirm_seeds // workers)
        return min(1.25 * rounds * ranking.leader.epochs * epoch_seconds(ranking.leader), self.settings.budget.time / 2)


def _confirm(ranking: Ranking) -> Start | Continue | None:
    for finalist in ranking.finalists:
        replicas = ranking.replicas(finalist)
        if cut_short := next((replica for replica in replicas if replica.state is TrialState.PAUSED), None):
            return Continue(cut_short.number, cut_short.epochs)
        if len(replicas) < ranking.confirm_seeds:
            point = Point(dict(finalist.params), dict(finalist.config))
            return Start(point, finalist.epochs, replica_of=finalist.number)
    return None
