"""What a worker needs to build models that are not ours."""

from dataclasses import dataclass, field
from pathlib import PurePath

from hpo.domain.architectures import is_builder


@dataclass(frozen=True)
class Assets:
    """These travel by value, so a worker needs neither the user's files nor the internet."""

    sources: dict[str, bytes] = field(default_factory=dict)
    """Builder files, by file name."""
    search_path: tuple[str, ...] = ()
    """Where the builders' own imports are looked for, on machines that have these folders."""
    pretrained: dict[str, bytes] = field(default_factory=dict)
    """Published weights as safetensors, by model."""


def builder_file(model: str) -> PurePath | None:
    """The `nets.py` of `nets.py:build`, or None for any other kind of model."""
    location = model.rpartition(":")[0]
    return PurePath(location) if is_builder(model) and location.endswith(".py") else None
