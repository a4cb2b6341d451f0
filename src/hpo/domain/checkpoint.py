"""What a checkpoint says about itself, in its safetensors header."""

import json
from dataclasses import asdict, dataclass

from hpo.domain.trial import EpochResult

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
