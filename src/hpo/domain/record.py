"""What the ledger records about a sweep as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from hpo.domain.metric import METRICS, Metric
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

    @property
    def metric(self) -> Metric:
        return METRICS[self.settings["metric"]]

    def rank(self, trials: Sequence[Trial]) -> Ranking:
        confirm = self.settings["confirm"] or {"top": 0, "seeds": 0}
        return Ranking(trials, self.metric, confirm["top"], confirm["seeds"])
