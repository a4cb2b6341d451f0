"""A trial and its results, as the ledger records them."""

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
class EpochResult:
    epoch: int
    train_loss: float
    val_loss: float
    val_accuracy: float
    val_balanced_accuracy: float
    val_f1: float
    images_per_second: float
    seconds: float
    """Training and validation together."""
    finished_at: float


@dataclass(frozen=True)
class Evaluation:
    """Scores on one split."""

    loss: float
    accuracy: float
    balanced_accuracy: float
    f1: float
    images: int
    confusion: list[list[int]] = field(default_factory=list)
    """[true class, predicted class, count] for each pair that occurs."""
    mistakes: list[dict[str, Any]] = field(default_factory=list)
    """The most confident errors: label, predicted, probability, and the image as base64 PNG."""


@dataclass(frozen=True)
class Trial:
    number: int
    params: Config
    """The values of the parameters that the sweep file names."""
    config: Config
    """`params` over the sweep's defaults: everything that training reads."""
    seed: int
    state: TrialState = TrialState.PAUSED
    target_epoch: int = 0
    """Where its latest job was to end. A paused trial short of this was interrupted."""
    history: tuple[EpochResult, ...] = ()
    attempt: int = 0
    """Counts its jobs, so that a late word from an earlier one can be told apart."""
    in_space: bool = True
    replica_of: int | None = None
    """The trial that this one repeats on another seed, to confirm it."""
    excused: bool = False
    """It failed before the space moved away from it, and uses no budget."""
    num_parameters: int | None = None
    flops: int | None = None
    latency_ms: float | None = None
    """This and `flops` are measured only where the sweep has a use for them."""
    device: str | None = None
    test: Evaluation | None = None
    error: str | None = None
    created_at: float = 0.0
    mlflow_run_id: str | None = None

    @property
    def epochs(self) -> int:
        return int(self.config["epochs"])

    @property
    def epochs_done(self) -> int:
        return len(self.history)

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.history)

    @property
    def uses_budget(self) -> bool:
        return self.replica_of is None and not self.excused

    def paused_or_completed(self) -> "Trial":
        """This trial once no job is training it."""
        done = self.epochs_done >= self.epochs
        return replace(self, state=TrialState.COMPLETED if done else TrialState.PAUSED)
