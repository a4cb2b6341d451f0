"""What is needed, besides trained weights, to rebuild a classifier and preprocess its input. Imports no torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import PurePath

from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.core.user_code import file_of
from hpo.models.architectures import is_builder

CARD_KEY = "hpo.card"
"""The key under which a weights file's header holds its model card."""
FORMAT = 1
"""The version of a model card's JSON."""


@dataclass(frozen=True)
class ModelCard:
    """A classifier's hyperparameters, class names and input format. Stored as JSON with its weights."""

    config: Config
    classes: list[str]
    image_size: int
    channels: int
    mean: list[float]
    """Per channel, for pixels scaled to 0..1. With three values, grey images are broadcast to three channels."""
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
    """The code and pretrained weights that building a network may need.

    They are sent to Ray workers as bytes, so a worker needs neither the user's files nor the internet.
    """

    sources: dict[str, bytes] = field(default_factory=dict)
    """The content of each file that defines a user's model, such as `nets.py`, by file name."""
    search_path: tuple[str, ...] = ()
    """Folders in which to look for the modules that `sources` import, on machines where the folders exist."""
    pretrained: dict[str, bytes] = field(default_factory=dict)
    """Pretrained weights in the safetensors format, by model name."""


def builder_file(model: str) -> PurePath | None:
    """The `nets.py` of `nets.py:build`, or None for any other kind of model."""
    return file_of(model) if is_builder(model) else None
