"""Everything but the weights that is needed to rebuild a classifier and feed it."""

import json
from dataclasses import asdict, dataclass

from hpo.domain.errors import InputError
from hpo.domain.hyperparameter import Config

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
