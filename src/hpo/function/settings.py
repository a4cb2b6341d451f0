"""What the workers of a function's sweep get of its sweep file."""

from collections.abc import Mapping
from dataclasses import dataclass

from hpo.function.source import FunctionSource


@dataclass(frozen=True)
class StudySettings:
    """How the values of an Optuna objective are drawn, and whether its trials are pruned."""

    sampler: str
    prunes: bool


@dataclass(frozen=True)
class WorkerSettings:
    source: FunctionSource
    sweep_name: str
    nested: Mapping[str, tuple[str, ...]]
    study: StudySettings | None
    """None unless the function is an Optuna objective."""
