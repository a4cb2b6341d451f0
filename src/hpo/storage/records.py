"""What the ledger records about a sweep as a whole."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass
from enum import StrEnum
from typing import Any

from hpo.core.metric import Metric, objectives_of
from hpo.core.ranking import Ranking
from hpo.core.trial import EpochResult, Evaluation, Trial, TrialState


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
class WarmStartTrial:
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
    lessons: list[WarmStartTrial] = field(default_factory=list)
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


def encode(record: Trial | SweepRecord) -> str:
    return json.dumps(record, default=_fields, separators=(",", ":"))


def _fields(value: object) -> dict[str, Any]:
    assert is_dataclass(value)
    return vars(value)


def decode_trial(text: str) -> Trial:
    fields = json.loads(text)
    fields["state"] = TrialState(fields["state"])
    fields["history"] = tuple(EpochResult(**result) for result in fields["history"])
    fields["test"] = fields["test"] and Evaluation(**fields["test"])
    return Trial(**fields)


def decode_sweep(text: str) -> SweepRecord:
    fields = json.loads(text)
    fields["lessons"] = [WarmStartTrial(**lesson) for lesson in fields.get("lessons", ())]
    return SweepRecord(**{**fields, "state": SweepState(fields["state"]), "data": DataRecord(**fields["data"])})
