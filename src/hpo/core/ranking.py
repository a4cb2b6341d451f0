"""The leaderboard of a sweep: which trial leads, which wins, and whose weights are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from hpo.core.metric import Metric, objective_losses, objective_values
from hpo.core.pareto import layers
from hpo.core.trial import BROKEN, RESUMABLE, Trial, TrialState


def leaderboard_key(trial: Trial, objectives: Sequence[Metric]) -> tuple[float, ...]:
    """Sorts the best trial first. Of two with the same scores, that is the one trained longer, and then the earlier."""
    losses = objective_losses(trial, objectives)
    return not trial.in_space, not trial.is_eligible, *losses, -trial.epochs_done, trial.number


@dataclass(frozen=True)
class Ranking:
    """Orders trials by their best score so far. A trial's place against another depends on those two alone.

    Trials that were trained for different lengths are compared fairly by `hpo.search.rungs` instead.
    """

    trials: Sequence[Trial]
    objectives: Sequence[Metric]
    """The first decides the winner. With more than one, this is a Pareto search."""
    confirm_top: int = 0
    confirm_seeds: int = 0
    unfinished_can_win: bool = False
    """True under a time budget, where the best validated weights win whether or not their trial has finished."""
    folds: int | None = None
    """With cross-validation, the number of folds. Each of a finalist's replicas is then validated on one of them."""

    @property
    def metric(self) -> Metric:
        return self.objectives[0]

    @property
    def is_pareto(self) -> bool:
        return len(self.objectives) > 1

    @cached_property
    def has_margins(self) -> bool:
        """Whether some trial is ranked by another number than its score."""
        return any(self.metric.ranked_score(trial) != self.metric.score(trial) for trial in self.leaderboard)

    def values(self, trial: Trial) -> dict[str, float | None]:
        """The trial's value in each objective, by name."""
        names = (objective.name for objective in self.objectives)
        return dict(zip(names, objective_values(trial, self.objectives), strict=True))

    @cached_property
    def leaderboard(self) -> list[Trial]:
        """The searched trials, best first. Those outside the current space come last."""
        return sorted(
            (trial for trial in self.trials if trial.replica_of is None),
            key=lambda trial: leaderboard_key(trial, self.objectives),
        )

    @cached_property
    def completed(self) -> list[Trial]:
        """The trials in the current space that were trained in full, best first."""
        return [t for t in self.leaderboard if t.in_space and t.is_eligible and t.state is TrialState.COMPLETED]

    @cached_property
    def scored(self) -> list[Trial]:
        """The trials in the current space that have a score, best first."""
        return [trial for trial in self.leaderboard if trial.in_space and self.metric.score(trial) is not None]

    @property
    def candidates(self) -> list[Trial]:
        """The trials that can win, best first."""
        return [trial for trial in self.scored if trial.is_eligible] if self.unfinished_can_win else self.completed

    @cached_property
    def front(self) -> list[Trial]:
        """The Pareto front of the trials that can win, best metric first. Empty with a single objective."""
        return self.undominated(self.candidates) if self.is_pareto else []

    def undominated(self, trials: Sequence[Trial]) -> list[Trial]:
        found = layers([objective_losses(trial, self.objectives) for trial in trials])
        return [trials[index] for index in found[0]] if found else []

    @cached_property
    def finalists(self) -> list[Trial]:
        """The trials that `confirm` trains again on fresh seeds. None while an unfinished fixed-length trial leads."""
        if not self.confirm_top:
            return []
        repeatable = [t for t in self.candidates if t.state is TrialState.COMPLETED or t.has_auto_epochs]
        return repeatable[: self.confirm_top] if repeatable and repeatable[0] is self.candidates[0] else []

    def replicas(self, trial: Trial) -> list[Trial]:
        """The trial's repeats on fresh seeds. Those of an `auto` trial lapse when it is trained further."""
        replicas = (
            replica for replica in self.trials if (replica.replica_of, replica.folds) == (trial.number, self.folds)
        )
        return [each for each in replicas if not trial.has_auto_epochs or each.target_epoch == trial.epochs_done]

    @cached_property
    def confirmed(self) -> bool:
        """Whether every finalist has been retrained on all of its fresh seeds."""
        return bool(self.finalists) and all(
            sum(replica.state not in RESUMABLE for replica in self.replicas(trial)) >= self.confirm_seeds
            for trial in self.finalists
        )

    def replica_scores(self, trial: Trial) -> list[float]:
        completed = [replica for replica in self.replicas(trial) if replica.state is TrialState.COMPLETED]
        return [score for replica in completed if (score := self.metric.score(replica)) is not None]

    @cached_property
    def winner(self) -> Trial | None:
        if self.confirmed:
            return min(self.finalists, key=self._confirmed_loss)
        return self.candidates[0] if self.candidates else None

    @property
    def leader(self) -> Trial | None:
        """The winner or, until there is one, the trial with the best score so far."""
        return self.winner or next(iter(self.scored), None)

    def best_to_keep(self, count: int) -> list[Trial]:
        """The trials whose weights are kept: the Pareto front, and the best `count`, those that can win first.

        The space may be widened again, so a trial that is outside it keeps whatever weights it has.
        """
        can_win = {trial.number for trial in self.candidates}
        best = sorted(self.scored, key=lambda t: (t is not self.winner, t.number not in can_win))[:count]
        outside = [trial for trial in self.leaderboard if not trial.in_space]
        return list({trial.number: trial for trial in (*best, *self.front, *outside)}.values())

    def _confirmed_loss(self, trial: Trial) -> tuple[int, float]:
        # A configuration that diverged on some seeds ranks below those that never did. A seed that failed in any
        # other way, as when its worker died, says nothing about the score.
        diverged = sum(replica.state is TrialState.DIVERGED for replica in self.replicas(trial))
        # The original score was chosen for being high, so it counts only where there is no other.
        scores = self.replica_scores(trial)
        return diverged, self.metric.loss(fmean(scores) if scores else self.metric.score(trial))


class Improvement(NamedTuple):
    """A result that beat every earlier result of the sweep."""

    seconds: float
    """Training and validation time until then, summed over all trials."""
    value: float
    trial: int
    finished_at: float


def best_so_far(ranking: Ranking) -> list[Improvement]:
    """The number that ranks the trials, at its best against the compute spent. It ends at the leader's.

    A result above that does not count: it is a probe's on a part of the images, or that of a trial that cannot win.
    """
    metric, improvements = ranking.metric, list[Improvement]()
    final = metric.best_result(ranking.leader.history) if ranking.leader else None
    results = ((result, trial) for trial in ranking.leaderboard for result in trial.history)
    seconds, best = 0.0, None
    for result, trial in sorted(results, key=lambda pair: pair[0].finished_at):
        seconds += result.seconds
        if final is None or trial.state in BROKEN or not trial.is_eligible or result.intermediate:
            continue
        if metric.rank_key(final) <= metric.rank_key(result) and (best is None or metric.rank_key(result) < best):
            best = metric.rank_key(result)
            improvements.append(Improvement(seconds, metric.ranked_value(result), trial.number, result.finished_at))
    return improvements
