"""Jobs: what the driver asks of a worker, and what the worker sends back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from hpo.core.hyperparameter import Config
from hpo.core.metric import Metric
from hpo.core.trial import Evaluation, Result


@dataclass(frozen=True)
class Job:
    """Train a trial from the end of its `history` up to `until_epoch`, or evaluate its best weights."""

    trial: int
    attempt: int
    config: Config = field(repr=False)
    seed: int
    objectives: tuple[Metric, ...]
    history: tuple[Result, ...] = field(repr=False)
    """Empty, or ending in a result whose `state` is on disk and intact."""
    until_epoch: float | None
    """The job ends at the first checkpoint from this epoch on. None asks for the evaluation on the test split."""
    measurements: Mapping[str, float] = field(default_factory=dict)
    """What earlier jobs of the trial have measured, and this one need not measure again."""
    rungs: tuple[float, ...] = ()
    """The epochs at which a job that has no checkpoint to pause at asks the scheduler whether to go on."""
    pause_at: float | None = None
    """Unix time after which the job ends at its next checkpoint."""
    stop_at: float | None = None
    """Unix time at which the sweep's time budget ends. After it, the job ends at its next result of any kind."""


class JobStatus(StrEnum):
    DONE = "done"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"
    BAD_METRICS = "bad_metrics"
    """The training code did not report the sweep's objectives as numbers."""
    WORKER_DIED = "worker_died"
    NOT_SAVED = "not_saved"


@dataclass(frozen=True)
class JobResult:
    """How a job ended. Its training results are not here: they reach the driver with the checkpoints."""

    status: JobStatus
    error: str | None = None
    test: Evaluation | None = None


@dataclass(frozen=True)
class Progress:
    """All that a trial has produced so far. Its fields are those of `Trial` with the same names."""

    history: tuple[Result, ...]
    measurements: Mapping[str, float] = field(default_factory=dict)
    device: str | None = None
    done: bool = False


class CheckpointIO(Protocol):
    """A job's access to its trial's folder, which may be on another machine. Any method may raise a StorageError."""

    def read(self, name: str) -> bytes:
        """The content of one saved file."""

    def download(self, name: str, destination: Path) -> None:
        """Copies a saved folder to `destination`."""

    def upload(self, source: Path, name: str) -> bool:
        """Sends a folder ahead of the `begin_saving` whose last result names it. False if it holds no file."""

    def begin_saving(self, progress: Progress, files: Mapping[str, bytes]) -> None:
        """Starts to store `progress` with the files that its last result names, while training goes on."""

    def finish_saving(self) -> tuple[Result, ...]:
        """Waits for the write in flight, and returns the trial's stored history, with the digests filled in."""
