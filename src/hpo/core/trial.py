"""A trial and its results, as the ledger records them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from hpo.core.hyperparameter import Config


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


@dataclass(frozen=True)
class Evaluation:
    """A trial's scores on one split of the data."""

    metrics: Mapping[str, float]
    samples: int
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON for the task's own sections of the report, such as a confusion matrix."""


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
    """The epoch at which the latest job was to end. A paused trial short of it was interrupted."""
    history: tuple[Result, ...] = ()
    done: bool = False
    """Whether the training code has ended by itself, which a user's function may do before `epochs`."""
    attempt: int = 0
    """How many jobs the trial has had. A late message from an earlier job is recognised by it."""
    in_space: bool = True
    """False if the sweep file has changed, and today's space does not contain this configuration."""
    replica_of: int | None = None
    """The trial that this one repeats on another seed, to confirm it."""
    exclude_from_budget: bool = False
    """True for a trial that failed, and was then left outside the space by the fix to the sweep file."""
    measurements: Mapping[str, float] = field(default_factory=dict)
    """Metrics that do not change with training, such as `num_parameters`."""
    device: str | None = None
    test: Evaluation | None = None
    error: str | None = None
    created_at: float = 0.0
    mlflow_run_id: str | None = None

    @property
    def epochs(self) -> float:
        return full_length(self.config)

    @property
    def epochs_done(self) -> float:
        return self.history[-1].epoch if self.history else 0

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.history)

    @property
    def uses_budget(self) -> bool:
        return self.replica_of is None and not self.exclude_from_budget

    @property
    def checkpoint_epoch(self) -> float:
        """The epoch of the latest result from which training can resume, or 0 if there is none."""
        return next((result.epoch for result in reversed(self.history) if result.state), 0)

    def paused_or_completed(self) -> "Trial":
        """This trial with the state that it has once no job is training it."""
        completed = self.done or self.epochs_done >= self.epochs
        return replace(self, state=TrialState.COMPLETED if completed else TrialState.PAUSED)


def full_length(config: Config) -> float:
    """The epochs of a complete trial. Infinite without `epochs`, when a trial runs until its function returns."""
    epochs: float = config.get("epochs", math.inf)
    return epochs
