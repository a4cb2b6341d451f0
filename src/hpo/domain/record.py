"""What the ledger records about a sweep as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from hpo.domain.metric import Metric, objectives_of
from hpo.domain.ranking import Ranking
from hpo.domain.trial import Trial


class SweepState(StrEnum):
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(frozen=True)
class DataRecord:
    description: str
    fingerprint: str
    classes: list[str]


@dataclass(frozen=True)
class Lesson:
    """A trial of the sweep that `search.warm_start` names."""

    params: dict[str, Any]
    share_ahead: float
    """How much of that sweep did better, from 0 to 1."""


@dataclass(frozen=True)
class SweepRecord:
    uuid: str
    settings: dict[str, Any]
    """The resolved sweep file of the latest run, without credentials."""
    varied: list[str]
    """The parameters that are searched over."""
    defaults: dict[str, dict[str, Any]]
    """Frozen when first used, so that a later release cannot change a sweep halfway."""
    data: DataRecord
    versions: dict[str, str]
    created_at: float
    trial_limit: int | None
    state: SweepState = SweepState.INTERRUPTED
    seconds: float = 0.0
    """The driver's running time, summed over resumes."""
    failing: list[int] = field(default_factory=list)
    """The trials that have failed since a job last succeeded."""
    error: str | None = None
    mlflow_run_id: str | None = None
    lessons: list[Lesson] = field(default_factory=list)
    """Best first. A copy, so that the earlier sweep may change or go."""

    @property
    def objectives(self) -> tuple[Metric, ...]:
        """The learning metric and then, in a Pareto search, the costs. Each can `score` a trial."""
        return objectives_of(self.settings["metric"])

    @property
    def metric(self) -> Metric:
        return self.objectives[0]

    def rank(self, trials: Sequence[Trial]) -> Ranking:
        confirm = self.settings["confirm"] or {"top": 0, "seeds": 0}
        return Ranking(trials, self.metric, confirm["top"], confirm["seeds"], self.objectives[1:])
