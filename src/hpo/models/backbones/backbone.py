"""What is known of an outside backbone before its weights are read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Backbone:
    """One model with one set of pretrained weights, which need not have been downloaded yet."""

    model: str
    mean: list[float]
    std: list[float]
    local: Path | None = None
    """The user's file or folder of weights."""
    architecture: dict[str, Any] | None = None
    """The config.json of an `hf/` model. This and the next two go into the fields of a `ModelCard`."""
    bgr: bool = False
    classifier_pooling: bool = False
