"""What is needed, besides trained weights, to rebuild a classifier and preprocess its input. Imports no torch."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path, PurePath
from typing import Any, TypeVar

from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.models.architectures import is_builder
from hpo.user_code.loading import file_of
from hpo.user_code.source_code import SourceCode

T = TypeVar("T")

CARD_KEY = "hpo.card"
"""The key under which a weights file's header holds its model card."""
FORMAT = 4
"""The version of a model card's JSON. Format 1 had only the fields that have no default."""
DEFAULT_THRESHOLD = 0.5
FAMILIARITY, VALIDATED, CROSS_VALIDATED = "hpo.familiarity/", "hpo.validated/", "hpo.cross_validated/"
"""The prefixes of the tensors in a weights file that are not the network's: those that tell unfamiliar images, the
head as it was validated, before `refit_head` replaced it, and the new head's cross-validated `rows` and `logits`."""


@dataclass(frozen=True)
class Decision:
    """A rule that takes the place of "the most probable class", in order to keep a promise.

    With `classes`, an image gets the most probable of those if their probabilities add up to `threshold`. Without, an
    image is unsure if no probability reaches it.
    """

    threshold: float
    rate: float
    """The promised recall of `classes`, or else the promised accuracy on the images that are not unsure."""
    classes: list[str]

    def __str__(self) -> str:
        if self.classes:
            return f"catches at least {100 * self.rate:g}% of {' and '.join(self.classes)}"
        return f"is right on at least {100 * self.rate:g}% of the images that it does not mark as unsure"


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
    resize: str = "crop"
    """How an image is made square: `crop`, `squash` or `pad`."""
    decoded_size: int | None = None
    """The side of that square, if it is scaled to `image_size` in a second step."""
    architecture: dict[str, Any] | None = None
    """The config.json of an `hf/` backbone."""
    base_weights: str | None = None
    """The SHA-256 of the pretrained weights, if the file holds only the tensors that differ from them."""
    code_digest: str | None = None
    """That of the user's builder and its imports, which are the `code_files`. The weights hold no code, so opening a
    file runs none."""
    code_files: list[str] | None = None
    levels: tuple[float, float] | None = None
    """The values of an image of more than 8 bits that become black and white."""
    bands: list[int] | None = None
    """The bands of an image that are read, counted from 1, if they are not simply its grey or its colours."""
    thresholds: list[float] | None = None
    """Only a multi-label model has them. It gives a label if the sigmoid of that logit is at least its threshold."""
    class_names: dict[str, str] | None = None
    """The sweep's `data.class_names`, by which `evaluate` reads the labels of other images."""
    bgr: bool = False
    """Whether the network reverses its input's channels, for an `hf/` backbone that was trained on BGR images."""
    classifier_pooling: bool = False
    """Whether an `hf/` backbone is transformers' image classifier without its head, and not the base model."""
    temperature: float = 1.0
    """The network's logits are divided by this, which calibrates its probabilities."""
    kernel_centres: int | None = None
    """With `head: kernel`, the number of images whose features the head holds."""
    decision: Decision | None = None
    int8_digest: str | None = None
    """The SHA-256 of the quantised model.onnx beside the weights, if that file is the model."""

    @property
    def can_be_unsure(self) -> bool:
        return self.decision is not None and not self.decision.classes

    def to_json(self) -> str:
        defaults = {each.name: each.default for each in fields(self)}
        written = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        return json.dumps({"format": FORMAT, **written}, indent=2)

    @classmethod
    def in_weights(cls, content: bytes) -> "ModelCard":
        """The card in the content of a safetensors file. The library reads a header only from a file on disk."""
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return cls.from_json(header["__metadata__"][CARD_KEY])

    @classmethod
    def from_json(cls, text: str) -> "ModelCard":
        written = json.loads(text)
        if (found := written.pop("format")) > FORMAT:
            raise InputError(f"This model has format {found}, and this hpo reads up to {FORMAT}. Upgrade hpo.")
        if "levels" in written:
            written["levels"] = tuple(written["levels"])
        if "decision" in written:
            written["decision"] = Decision(**written["decision"])
        return cls(**written)


@dataclass(frozen=True)
class PretrainedWeights:
    content: bytes | Path
    """In the safetensors format. A path serves only workers on the driver's machine."""
    sha256: str
    licence: str = ""

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()


@dataclass(frozen=True)
class ModelAssets:
    """The code and pretrained weights that building a network may need.

    They are sent to Ray workers, so a worker needs neither the user's files nor the internet.
    """

    code: dict[str, SourceCode] = field(default_factory=dict)
    """That of each builder, by its value of `model`."""
    pretrained: dict[tuple[str, str | None], PretrainedWeights] = field(default_factory=dict)
    """By `weights_key`."""


def with_prefix(tensors: Mapping[str, T], prefix: str) -> dict[str, T]:
    """The tensors whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def network_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    """Those of a weights file's tensors that belong to its network."""
    others = FAMILIARITY, VALIDATED, CROSS_VALIDATED
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(others)}


def builder_file(model: str) -> PurePath | None:
    """The `nets.py` of `nets.py:build`, or None for any other kind of model."""
    return file_of(model) if is_builder(model) else None
