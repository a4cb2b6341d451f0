"""The ledger's record of a sweep as a whole, and the JSON in which it and the trials are stored.

The records are decoded by hand. pydantic does it in 30 µs a trial, against 88, but it validates: one value of an
unexpected type, which nothing checks when it is written, would keep the whole sweep from opening.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from enum import StrEnum
from typing import Any

from hpo.config.domains import Domain, domain_from
from hpo.config.expressions import Expression
from hpo.config.secrets import redact
from hpo.config.settings import Settings
from hpo.core.hyperparameter import Hyperparameter
from hpo.core.job import Progress
from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.task import TaskRecord
from hpo.core.trial import Evaluation, Parent, Result, SavedFile, Suggestions, Timings, Trial, TrialState

Json = dict[str, Any]
DROPPED_IN_FORMAT_4 = ("sample_scores", "cv_score", "cv_margin")


class SweepState(StrEnum):
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(frozen=True)
class WarmStartTrial:
    """A trial of the earlier sweep that `search.warm_start` names."""

    params: dict[str, Any]
    percentile: float
    """The fraction of that sweep's trials that did better, from 0 to 1."""


@dataclass(frozen=True)
class CaseRecord:
    """One case of a searched parameter: its values, and the text of its condition."""

    domain: Domain
    when: str | None = None


class OrderKind(StrEnum):
    STOP_SWEEP = "stop sweep"
    STOP_TRIAL = "stop trial"
    ADD_TRIAL = "add trial"


@dataclass(frozen=True)
class Order:
    """What `hpo stop` or `hpo add` has asked of a sweep."""

    kind: OrderKind
    trial: int | None = None
    """The trial to stop or, once the order is done, the one that it has added."""
    params: Mapping[str, Any] = field(default_factory=dict)
    parent: Parent | None = None
    done: bool = False
    refusal: str | None = None
    """Why it was not carried out, if it is done and was not."""


@dataclass(frozen=True)
class SweepRecord:
    uuid: str
    settings: Settings
    """Those of the latest run, without credentials."""
    search_space: Mapping[str, Sequence[CaseRecord]]
    """The parameters that vary between trials, by name."""
    defaults: dict[str, dict[str, Any]]
    """Frozen when first used, so that a later release cannot change a sweep halfway."""
    task: TaskRecord
    versions: dict[str, str]
    created_at: float
    state: SweepState = SweepState.INTERRUPTED
    seconds: float = 0.0
    """The driver's running time, summed over resumes."""
    failing: list[int] = field(default_factory=list)
    """The trials that have failed since a job last succeeded."""
    error: str | None = None
    mlflow_run_id: str | None = None
    warm_start_trials: list[WarmStartTrial] = field(default_factory=list)
    """Best first. They are copied here, so that the earlier sweep may change or be deleted."""
    unfinished_can_win: bool = False
    """Whether the latest run had a time budget. A sweep of format 1 keeps its winner until it is run again."""
    clock_origin: float | None = None
    """The Unix time at which `seconds` would have been 0, had the latest run been the only one."""
    data_defaults: dict[str, Any] = field(default_factory=dict)
    """Keys of `data` that the sweep began with, and goes on with wherever its sweep file leaves them unset."""

    @property
    def varied(self) -> list[str]:
        return list(self.search_space)

    @property
    def objectives(self) -> tuple[Metric, ...]:
        return self.settings.objectives

    @property
    def metric(self) -> Metric:
        return self.objectives[0]

    def rank(self, trials: Sequence[Trial]) -> Ranking:
        return replace(self.settings.rank(trials), unfinished_can_win=self.unfinished_can_win)

    def with_domains_of(self, trials: Sequence[Trial]) -> "SweepRecord":
        """With the parameters that these trials of an Optuna objective have drawn in its search space."""
        drawn = {name: domain for t in trials if t.suggestions for name, domain in t.suggestions.domains.items()}
        cases = {name: [CaseRecord(domain_from(domain))] for name, domain in drawn.items()}
        return replace(self, search_space={**self.search_space, **cases})

    def domain_of(self, name: str, trial: Trial) -> Domain | None:
        """The values that the sweep file allows this trial for a searched parameter, if that can be told."""
        known = {each: Hyperparameter(each, None, None) for each in trial.config}
        for case in self.search_space[name]:
            try:
                if case.when is None or Expression(case.when, known).holds(trial.config):
                    return case.domain
            except ValueError:  # The condition uses a name that the trial does not record, such as image_size.
                break
        return None


def encode(record: object) -> str:
    """Takes a Trial, a SweepRecord, or plain JSON that holds dataclasses."""
    return json.dumps(record, default=_fields, separators=(",", ":"))


def _fields(value: object) -> Json:
    if isinstance(value, Settings):
        return value.resolved()
    if isinstance(value, Trial) and value.target_epoch == math.inf:  # JSON has no infinity.
        return vars(value) | {"target_epoch": None}
    assert is_dataclass(value)
    return vars(value)


def decode_trial(fields: Json) -> Trial:
    decoded: Json = {
        "state": TrialState(fields["state"]),
        "target_epoch": math.inf if fields["target_epoch"] is None else fields["target_epoch"],
        "history": tuple(map(_decode_result, fields["history"])),
        "test": fields["test"] and Evaluation(**fields["test"]),
        "timings": Timings(**fields.get("timings", {})),
        "suggestions": fields.get("suggestions") and Suggestions(**fields["suggestions"]),
        "parent": fields.get("parent") and Parent(**fields["parent"]),
    }
    return Trial(**fields | decoded)


def decode_progress(fields: Json) -> Progress:
    decoded: Json = {
        "history": tuple(map(_decode_result, fields["history"])),
        "timings": Timings(**fields.get("timings", {})),
        "suggestions": fields.get("suggestions") and Suggestions(**fields["suggestions"]),
    }
    return Progress(**fields | decoded)


def decode_order(fields: Json) -> Order:
    decoded: Json = {"kind": OrderKind(fields["kind"]), "parent": fields["parent"] and Parent(**fields["parent"])}
    return Order(**fields | decoded)


def decode_sweep(fields: Json) -> SweepRecord:
    decoded: Json = {
        "settings": _decode_settings(fields["settings"]),
        "search_space": {name: list(map(_decode_case, cases)) for name, cases in fields["search_space"].items()},
        "task": TaskRecord(**fields["task"] | {"warnings": tuple(fields["task"].get("warnings", ()))}),
        "state": SweepState(fields["state"]),
        "warm_start_trials": [WarmStartTrial(**each) for each in fields["warm_start_trials"]],
    }
    return SweepRecord(**fields | decoded)


def _decode_settings(fields: Json) -> Settings:
    """The tracking URI is not validated, since MLFLOW_TRACKING_URI may have given one that a sweep file cannot.

    It is redacted again, since hpo 0.2 and earlier stored some kinds of credentials.
    """
    uri = fields["tracking"]["uri"]
    settings = Settings.model_validate(fields | {"tracking": fields["tracking"] | {"uri": None}})
    return settings.model_copy(update={"tracking": settings.tracking.model_copy(update={"uri": uri and redact(uri)})})


def _decode_result(fields: Json) -> Result:
    decoded: Json = {role: SavedFile(**fields[role]) for role in ("state", "weights") if fields[role]}
    # A trial's progress file is not migrated with the ledger.
    return Result(**{name: value for name, value in fields.items() if name not in DROPPED_IN_FORMAT_4} | decoded)


def _decode_case(fields: Json) -> CaseRecord:
    return CaseRecord(domain_from(fields["domain"]), fields["when"])
