"""What the driver asks of a worker, and what comes back."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from hpo.core.trial import EpochResult, Evaluation
from hpo.models.card import ModelCard


@dataclass(frozen=True)
class Job:
    """Train a trial on from its `history` up to `until_epoch`, or evaluate its best weights."""

    trial: int
    attempt: int
    card: ModelCard = field(repr=False)
    seed: int
    metric: str
    history: tuple[EpochResult, ...] = field(repr=False)
    until_epoch: int | None
    """None asks for the test evaluation."""
    deadline: float | None = None
    """Unix time after which no further epoch is begun."""
    costs: dict[str, Any] = field(default_factory=dict)
    """The costs that its checkpoints carry, by name. One that is None is yet to be measured."""


class JobStatus(StrEnum):
    DONE = "done"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"
    WORKER_DIED = "worker_died"
    NOT_SAVED = "not_saved"


@dataclass(frozen=True)
class JobResult:
    """How a job ended. Epoch results are not here: they arrive inside checkpoints."""

    ending: JobStatus
    error: str | None = None
    test: Evaluation | None = None


CARD_KEY = "hpo.card"
_PROGRESS_KEY = "hpo.progress"


@dataclass(frozen=True)
class Checkpoint:
    """One finished epoch, as safetensors files. `weights` is set when the epoch is the trial's best."""

    epoch: int
    state: bytes
    weights: bytes | None


@dataclass(frozen=True)
class Progress:
    """Every result up to a checkpoint, so that the newest one alone brings the ledger up to date."""

    history: tuple[EpochResult, ...]
    num_parameters: int
    device: str
    flops: int | None = None
    latency_ms: float | None = None

    def to_header(self) -> dict[str, str]:
        return {_PROGRESS_KEY: json.dumps(asdict(self))}

    @classmethod
    def from_header(cls, header: dict[str, str]) -> "Progress":
        fields = json.loads(header[_PROGRESS_KEY])
        return cls(**{**fields, "history": tuple(EpochResult(**result) for result in fields["history"])})
