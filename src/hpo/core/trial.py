"""A trial and its results, as the ledger records them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, cast

from hpo.core.hyperparameter import Config

AUTO = "auto"
"""The value of `epochs` with which the scheduler decides each trial's length."""
MICRO_BATCH_SIZE = "micro_batch_size"
"""The metric of an image trial's result that says how far its batches were split for want of memory, if they were."""


class TrialState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    STOPPED = "stopped"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"


RESUMABLE = (TrialState.RUNNING, TrialState.PAUSED)
BROKEN = (TrialState.DIVERGED, TrialState.OUT_OF_MEMORY, TrialState.FAILED)


@dataclass(frozen=True)
class SavedFile:
    """A checkpoint file, or a folder of them, inside a trial's folder. It may have been deleted since."""

    name: str
    sha256: str | None = None
    """Filled in when the file is stored. Files of format 1 have none until their sweep is migrated."""


@dataclass(frozen=True)
class Result:
    """How far a trial has come, and its metrics at that point."""

    epoch: float
    """Epochs trained so far, which may be a fraction. For a user's function, the number of its reports."""
    metrics: Mapping[str, Any]
    """By name. The sweep's objectives are finite numbers, and other values are any plain JSON."""
    seconds: float
    """Time spent on training and validation since the previous result."""
    finished_at: float
    """Unix time."""
    state: SavedFile | None = None
    """The checkpoint from which training can resume at this point."""
    weights: SavedFile | None = None
    """The checkpoint to keep if this is the trial's best result. It may be the same as `state`."""
    validation_seconds: float = 0.0
    """The part of `seconds` that was spent on validation, where the task can tell."""
    single_pass: bool = False
    """Whether the trial ends after one epoch, and this result is a new fit to all its data so far. Such a result
    replaces the earlier ones as the trial's best, since one of those could only be ahead by chance."""
    unvalidated: bool = False
    """Whether the trial trains on all the data, and so has no validation score. Its latest result is then its best."""
    sample_size: int | None = None
    """The number of images that were validated, if they were only the first of the split's fixed random order."""
    margin: float = 0.0
    """What it is credited with in the ranking, beyond its value of the sweep's metric. A negative one counts against
    it. It depends on this result alone, so that no other trial can change its place."""
    intermediate: bool = False
    """Whether it was reported on the way to the value that counts, which is the one that an Optuna objective returns,
    or the last in a Tune script. So it stands for the trial only until the next result, and never wins."""

    @property
    def training_seconds(self) -> float:
        return self.seconds - self.validation_seconds


@dataclass(frozen=True)
class Timings:
    """How long a trial's smallest pieces of work take, in seconds. A time budget reserves these. 0 is unknown."""

    step: float = 0.0
    validation: float = 0.0
    test: float = 0.0
    """Only the part of it that does not fit in the allowance after the budget."""


@dataclass(frozen=True)
class Evaluation:
    """A trial's scores on one split of the data."""

    metrics: Mapping[str, float]
    samples: int
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON for the task's own sections of the report, such as a confusion matrix."""
    cut_short: bool = False
    """Whether time ran out first, so that `samples` is only a random part of the split."""


@dataclass(frozen=True)
class Suggestions:
    """What an Optuna objective has drawn from its `trial`, and has noted on it."""

    params: Config = field(default_factory=dict)
    domains: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What each parameter was drawn from, as the fields of a `Choice` or a `Range`."""
    user_attrs: Mapping[str, Any] = field(default_factory=dict)
    constraints: Mapping[str, float] = field(default_factory=dict)
    """A value above 0 means that the constraint is violated."""


@dataclass(frozen=True)
class Parent:
    """The checkpoint of another trial, from which a trial starts."""

    trial: int
    checkpoint: str
    """The path of its copy, from the sweep's folder."""
    epoch: float
    """The epochs that the new trial counts as done. A function goes on counting, and an image trial starts from 0."""


@dataclass(frozen=True)
class Trial:
    number: int
    params: Config
    """The values of the parameters that the sweep file names."""
    config: Config
    """`params` over the sweep's defaults: everything that training reads."""
    seed: int
    state: TrialState = TrialState.PAUSED
    target_epoch: float = 0
    """The epoch at which the latest job was to end."""
    target_seconds: float | None = None
    """The training time at which the latest job was to end, if that came before `target_epoch`."""
    history: tuple[Result, ...] = ()
    done: bool = False
    """Whether training has ended by itself: a user's function has returned, or a trial can improve no further."""
    attempt: int = 0
    """How many jobs the trial has had. A late message from an earlier job is recognised by it."""
    in_space: bool = True
    """False if the sweep file has changed, and today's space does not contain this configuration."""
    replica_of: int | None = None
    """The trial that this one repeats on another seed, to confirm it."""
    fold: int | None = None
    """Under cross-validation, the fold on which a replica is validated. It is trained on the rest of the `folds`."""
    folds: int | None = None
    exclude_from_budget: bool = False
    """True for a trial that failed, and was then left outside the space by the fix to the sweep file."""
    measurements: Mapping[str, float] = field(default_factory=dict)
    """Metrics that do not change with training, such as `num_parameters`."""
    code_digest: str | None = None
    """The version of the user's builder or function that last trained it."""
    device: str | None = None
    timings: Timings = field(default_factory=Timings)
    test: Evaluation | None = None
    error: str | None = None
    created_at: float = 0.0
    mlflow_run_id: str | None = None
    suggestions: Suggestions | None = None
    added: bool = False
    """Whether `hpo add` asked for it. It then comes on top of `budget.trials`, and may lie outside the space."""
    parent: Parent | None = None
    sets_own_length: bool = False
    """Whether its `epochs`, if it has any, is not its number of results. Only its own end then completes it."""

    @property
    def epochs(self) -> float:
        return math.inf if self.sets_own_length else full_length(self.config)

    @property
    def epochs_done(self) -> float:
        return self.history[-1].epoch if self.history else 0

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.history)

    @property
    def training_seconds(self) -> float:
        return sum(result.training_seconds for result in self.history)

    @property
    def has_auto_epochs(self) -> bool:
        return self.config.get("epochs") == AUTO

    @property
    def is_single_pass(self) -> bool:
        return bool(self.history) and self.history[-1].single_pass

    @property
    def is_short_of_target(self) -> bool:
        """Whether the latest job has yet to get where it was to end. If the trial is paused, it was interrupted."""
        has_time_left = self.target_seconds is None or self.training_seconds < self.target_seconds
        return self.epochs_done < self.target_epoch and has_time_left

    @property
    def uses_budget(self) -> bool:
        return self.replica_of is None and not self.exclude_from_budget

    @property
    def is_eligible(self) -> bool:
        """False for an Optuna objective's trial that has returned no value, or has violated a constraint."""
        if self.suggestions is None:
            return True
        has_value = bool(self.history) and not self.history[-1].intermediate
        return has_value and all(value <= 0 for value in self.suggestions.constraints.values())

    @property
    def shown_state(self) -> str:
        """As the terminal, the report and MLflow name it."""
        is_infeasible = self.state is TrialState.COMPLETED and bool(self.history) and not self.is_eligible
        return "infeasible" if is_infeasible else str(self.state)

    @property
    def checkpoint_epoch(self) -> float:
        """The epoch of the latest result from which training can resume, or 0 if there is none."""
        return next((result.epoch for result in reversed(self.history) if result.state), 0)

    def paused_or_completed(self) -> "Trial":
        """This trial with the state that it has once no job is training it."""
        # A replica of an `auto` trial is trained for as many epochs as that trial was.
        full = self.target_epoch if self.has_auto_epochs and self.replica_of is not None else self.epochs
        completed = self.done or self.epochs_done >= full
        return replace(self, state=TrialState.COMPLETED if completed else TrialState.PAUSED)


def full_length(config: Config) -> float:
    """The epochs of a complete trial. Infinite with `epochs: auto`, and for a function that runs until it returns."""
    epochs = config.get("epochs", AUTO)
    return math.inf if epochs == AUTO else cast(float, epochs)
