"""Everything but the weights that is needed to rebuild a classifier and feed it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import PurePath

from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.models.architectures import is_builder

FORMAT = 1


@dataclass(frozen=True)
class ModelCard:
    config: Config
    classes: list[str]
    image_size: int
    channels: int
    mean: list[float]
    """Per channel, for pixels scaled to 0..1. Three values on grey images turn them into colour ones."""
    std: list[float]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str) -> "ModelCard":
        fields = json.loads(text)
        if (found := fields.pop("format")) > FORMAT:
            raise InputError(f"This model has format {found}, and this hpo reads up to {FORMAT}. Upgrade hpo.")
        return cls(**fields)


@dataclass(frozen=True)
class ModelAssets:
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
