"""Jobs: what the driver asks of a worker, and what the worker sends back."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Protocol

from hpo.core.hyperparameter import Config
from hpo.core.metric import Metric
from hpo.core.trial import Evaluation, Parent, Result, Suggestions, Timings, Trial

if TYPE_CHECKING:
    from hpo.user_code.source_code import SourceCode

FileContent = bytes | PickleBuffer
"""Ray sends a PickleBuffer without holding the GIL."""


@dataclass(frozen=True)
class Deadline:
    """The end of a sweep's time budget, as Unix times.

    Training and validation are planned to end with the budget. The last part of the test, the report and MLflow follow
    within the `allowance`. Work that takes longer than planned is cut off at a fraction of the allowance.
    """

    at: float
    budget_seconds: float
    test_seconds: float = 0.0
    """The time that is reserved for testing the sweep's leader."""

    @property
    def allowance(self) -> float:
        """The seconds by which the command may outlast the budget."""
        return max(15.0, 0.05 * self.budget_seconds)

    @property
    def results_at(self) -> float:
        """When jobs are to have saved their last results."""
        return self.at - self.test_seconds

    @property
    def test_allowance(self) -> float:
        """The seconds of the test that are planned for after the budget."""
        return 0.25 * self.allowance

    @property
    def validation_cut_at(self) -> float:
        return self.at + 0.2 * self.allowance

    @property
    def test_cut_at(self) -> float:
        return self.at + 0.55 * self.allowance

    @property
    def exit_at(self) -> float:
        """When the run stops waiting for MLflow."""
        return self.at + 0.85 * self.allowance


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
    timings: Timings = field(default_factory=Timings, repr=False)
    """As of the trial's last job."""
    rungs: tuple[float, ...] = ()
    """The epochs at which a job that has no checkpoint to pause at asks the scheduler whether to go on."""
    until_seconds: float | None = None
    """The job also ends once the trial has trained for this long, over all its jobs."""
    pause_at: float | None = None
    """Unix time after which the job ends as soon as it can save a checkpoint."""
    deadline: Deadline | None = None
    result_to_beat: Result | None = field(default=None, repr=False)
    """The sweep's best result so far."""
    idle_workers: int = 0
    """The workers that have nothing to do while this job runs. Where they share its machine, it may use their cores."""
    earlier_code: "SourceCode | None" = field(default=None, repr=False)
    """The builder that the trial began with, if that has been edited since."""
    sweep_uuid: str = ""
    is_replica: bool = False
    fold: int | None = None
    """The fold of the training and validation images to validate on, in place of the validation split."""
    params: Config = field(default_factory=dict, repr=False)
    """For an Optuna objective, the values that are settled: those that were asked for, or drawn before a kill."""
    parent: Parent | None = None

    clock_origin: float | None = None
    """The Unix time from which the sweep's time counts. None for a job that no time budget is to limit."""

    @property
    def is_test(self) -> bool:
        return self.until_epoch is None

    def under(self, budget_seconds: float | None) -> "Job":
        """The job with the deadline of this time budget, to which the sweep's may have been changed."""
        if self.clock_origin is None or budget_seconds == (self.deadline and self.deadline.budget_seconds):
            return self
        if budget_seconds is None:
            return replace(self, deadline=None)
        test_seconds = self.deadline.test_seconds if self.deadline else 0.0
        return replace(self, deadline=Deadline(self.clock_origin + budget_seconds, budget_seconds, test_seconds))

    def shifted(self, seconds: float) -> "Job":
        """The job for a machine whose clock is so many seconds ahead of the driver's."""
        deadline = self.deadline and replace(self.deadline, at=self.deadline.at + seconds)
        pause_at, clock_origin = (moment and moment + seconds for moment in (self.pause_at, self.clock_origin))
        return replace(self, deadline=deadline, pause_at=pause_at, clock_origin=clock_origin)


class JobStatus(StrEnum):
    DONE = "done"
    PRUNED = "pruned"
    """An Optuna objective has given its trial up."""
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"
    BAD_METRICS = "bad_metrics"
    """The training code did not report the sweep's objectives as numbers."""
    WORKER_DIED = "worker_died"
    CRASHED = "crashed"
    """The worker died of a signal that its own code caused, such as SIGSEGV."""
    KILLED_FOR_MEMORY = "killed_for_memory"
    NOT_SAVED = "not_saved"
    BAD_DEVICE = "bad_device"
    """The worker cannot train on its device, which is no fault of the trial's."""
    NODE_LACKS_DATA = "node_lacks_data"
    """The job was not begun, and is to be given to another node. The error is the missing path."""
    STALLED = "stalled"
    """The driver ended the job, since it had made no progress for too long."""
    OUT_OF_TIME = "out_of_time"
    """The driver ended the job, since the time budget had ended."""
    STOPPED = "stopped"
    """The driver ended the job, since `hpo stop` had asked for that."""


WORKER_DEATHS = (JobStatus.WORKER_DIED, JobStatus.CRASHED, JobStatus.KILLED_FOR_MEMORY)


@dataclass(frozen=True)
class JobResult:
    """How a job ended. Its training results are not here: they reach the driver with the checkpoints."""

    status: JobStatus
    error: str | None = None
    test: Evaluation | None = None
    timings: Timings | None = None
    """Given by a job that ended without a result, because the time left was too short for one."""
    node_id: str | None = None
    """Given with NODE_LACKS_DATA."""
    warning: str | None = None
    """Something that the user is to be told, once in a run."""


@dataclass(frozen=True)
class Progress:
    """All that a trial has produced so far. Its fields are those of `Trial` with the same names."""

    history: tuple[Result, ...]
    measurements: Mapping[str, float] = field(default_factory=dict)
    device: str | None = None
    done: bool = False
    timings: Timings = field(default_factory=Timings)
    suggestions: Suggestions | None = None
    sets_own_length: bool = False


class Phase(StrEnum):
    STARTING = "starting"
    COMPILING = "compiling"
    TRAINING = "training"
    VALIDATING = "validating"
    TESTING = "testing"


@dataclass(frozen=True)
class Heartbeat:
    """What a job is doing. A worker sends one only when it has made progress, and none is stored."""

    phase: Phase
    epoch: float | None = None
    """Epochs trained so far, with the fraction of the current one."""
    loss: float | None = None
    images_per_second: float | None = None


class CheckpointIO(Protocol):
    """A job's access to its trial's folder, which may be on another machine. Any method may raise a StorageError."""

    def read(self, name: str) -> bytes:
        """The content of one saved file."""

    def download(self, name: str, destination: Path) -> None:
        """Copies a saved folder to `destination`."""

    def upload(self, source: Path, name: str) -> bool:
        """Sends a folder ahead of the `begin_saving` whose last result names it. False if it is empty."""

    def working_folder(self, scratch: Path) -> AbstractContextManager[Path]:
        """A folder whose files the sweep keeps. On another machine it lies in `scratch`, and is sent at the end."""

    def begin_saving(self, progress: Progress, files: Mapping[str, Callable[[], FileContent]]) -> None:
        """Starts to store `progress` with the files that its new results name. Another thread fetches their content."""

    def finish_saving(self) -> tuple[Result, ...]:
        """Waits for the write in flight, and returns the trial's stored history, with the digests filled in."""

    def begin_snapshot(self, state: Callable[[], FileContent]) -> None:
        """Starts to store a state from after the trial's last result. It replaces any earlier snapshot."""

    def read_snapshot(self) -> bytes | None:
        """The snapshot that follows the job's history, if there is an intact one."""

    def trials_since(self, revision: int) -> tuple[int, list[Trial]]:
        """The ledger's revision, and the sweep's trials that have changed since the one given."""

    def budget_seconds(self) -> float | None:
        """The sweep's time budget, as of a few seconds ago. Cheap enough for every step."""

    def heartbeat(self, describe: Callable[[], Heartbeat]) -> None:
        """Tells the driver of progress. Cheap enough for every step: `describe` is called twice a second at most."""
