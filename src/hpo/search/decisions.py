"""What the search can ask for."""

from dataclasses import dataclass

from hpo.spec.space import Point


@dataclass(frozen=True)
class Start:
    point: Point
    until_epoch: int
    replica_of: int | None = None
    seconds: float | None = None
    """How long the job may go on beginning epochs."""


@dataclass(frozen=True)
class Continue:
    trial: int
    until_epoch: int
    seconds: float | None = None


@dataclass(frozen=True)
class Evaluate:
    trial: int


Decision = Start | Continue | Evaluate
