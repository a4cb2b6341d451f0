"""Who leads, who wins and whose weights are worth keeping."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from hpo.core.metric import Metric
from hpo.core.pareto import Losses, layers
from hpo.core.trial import BROKEN, RESUMABLE, Trial, TrialState


@dataclass(frozen=True)
class Ranking:
    trials: Sequence[Trial]
    metric: Metric
    confirm_top: int = 0
    confirm_seeds: int = 0
    costs: Sequence[Metric] = ()
    """The further objectives of a Pareto search."""

    @cached_property
    def leaderboard(self) -> list[Trial]:
        """The searched trials, best first. Those outside the current space come last."""
        return sorted(
            (trial for trial in self.trials if trial.replica_of is None),
            key=lambda trial: (not trial.in_space, self._losses(trial), -trial.epochs_done, trial.number),
        )

    @cached_property
    def contenders(self) -> list[Trial]:
        """The trials that could win, best first."""
        return [trial for trial in self.leaderboard if trial.in_space and trial.state is TrialState.COMPLETED]

    @cached_property
    def front(self) -> list[Trial]:
        """The contenders that no other matches in every objective, best metric first. Empty without costs."""
        return self.undominated(self.contenders) if self.costs else []

    def undominated(self, trials: Sequence[Trial]) -> list[Trial]:
        return [trials[index] for layer in layers([self._losses(trial) for trial in trials])[:1] for index in layer]

    @property
    def finalists(self) -> list[Trial]:
        return self.contenders[: self.confirm_top]

    def replicas(self, trial: Trial) -> list[Trial]:
        return [replica for replica in self.trials if replica.replica_of == trial.number]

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
        return self.contenders[0] if self.contenders else None

    @property
    def leader(self) -> Trial | None:
        """The winner, or until there is one, the provisional best."""
        scored = (trial for trial in self.leaderboard if trial.in_space and self.metric.score(trial) is not None)
        return self.winner or next(scored, None)

    def best_to_keep(self, count: int) -> list[Trial]:
        """Whose weights are kept: `count` trials (the winner, completed trials, the rest), and the whole front."""
        scored = [trial for trial in self.leaderboard if self.metric.score(trial) is not None]
        best = sorted(
            scored,
            key=lambda trial: (trial is not self.winner, trial.state is not TrialState.COMPLETED, self._loss(trial)),
        )[:count]
        return list({trial.number: trial for trial in (*best, *self.front)}.values())

    def _losses(self, trial: Trial) -> Losses:
        return self._loss(trial), *(cost.loss(cost.score(trial)) for cost in self.costs)

    def _loss(self, trial: Trial) -> float:
        return self.metric.loss(self.metric.score(trial))

    def _confirmed_loss(self, trial: Trial) -> tuple[int, float]:
        # The original score is left out of the mean: it was chosen for being high. A configuration
        # that broke on some seeds ranks below those that never did.
        scores = self.replica_scores(trial)
        return max(0, self.confirm_seeds - len(scores)), self.metric.loss(fmean(scores) if scores else None)


class Step(NamedTuple):
    seconds: float
    """Of training and validation, summed over all trials."""
    value: float
    trial: int
    at: float


def best_so_far(trials: Sequence[Trial], metric: Metric) -> list[Step]:
    steps: list[Step] = []
    seconds = 0.0
    for result, trial in sorted(((r, t) for t in trials for r in t.history), key=lambda pair: pair[0].finished_at):
        seconds += result.seconds
        value = getattr(result, metric.name)
        if trial.state not in BROKEN and (not steps or metric.loss(value) < metric.loss(steps[-1].value)):
            steps.append(Step(seconds, value, trial.number, result.finished_at))
    return steps
