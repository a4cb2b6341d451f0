"""What the driver asks of a worker, and what comes back."""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from hpo.domain.card import ModelCard
from hpo.domain.trial import EpochResult, Evaluation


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


class Ending(StrEnum):
    DONE = "done"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"
    WORKER_DIED = "worker_died"
    NOT_SAVED = "not_saved"


@dataclass(frozen=True)
class Outcome:
    """How a job ended. Epoch results are not here: they arrive inside checkpoints."""

    ending: Ending
    error: str | None = None
    test: Evaluation | None = None


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on `parts` alone, in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])
