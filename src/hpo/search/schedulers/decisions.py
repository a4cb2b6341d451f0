"""What the scheduler can tell a free worker to do."""

from dataclasses import dataclass

from hpo.config.space import Point


@dataclass(frozen=True)
class Start:
    """Start a new trial, and train it up to `until_epoch`."""

    point: Point
    until_epoch: float
    replica_of: int | None = None
    fold: int | None = None
    until_seconds: float | None = None
    """The job also ends once the trial has trained for this long."""
    pause_after: float | None = None
    """After this many seconds the job is interrupted, so that the scheduler can decide again."""


@dataclass(frozen=True)
class Continue:
    """Train a paused trial up to `until_epoch`. The other limits are those of `Start`."""

    trial: int
    until_epoch: float
    until_seconds: float | None = None
    pause_after: float | None = None


@dataclass(frozen=True)
class Evaluate:
    """Score a trial's best weights on the test split."""

    trial: int


Decision = Start | Continue | Evaluate
