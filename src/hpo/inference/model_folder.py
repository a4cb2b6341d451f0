"""A model that stands alone: its weights, its card, and its builder if that is the user's."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import safetensors.numpy

from hpo.core.errors import InputError
from hpo.datasets.split_record import SplitRecord
from hpo.models.architectures import is_builder, weights_key
from hpo.models.backbones.digests import has_digest
from hpo.models.card import (
    CARD_KEY,
    CROSS_VALIDATED,
    VALIDATED,
    ModelAssets,
    ModelCard,
    PretrainedWeights,
    builder_file,
    with_prefix,
)
from hpo.storage.checksum import BLANK_CHECKSUM, matches_checksum, with_checksum
from hpo.storage.files import read_header, sha256_of
from hpo.storage.folder import BACKBONES, BUILDERS, SPLIT
from hpo.user_code.source_code import CODE, SourceCode

T = TypeVar("T")

WEIGHTS = "model.safetensors"
CARD = "model.json"
ONNX, PT2 = "model.onnx", "model.pt2"
_HISTORY = ("training", "warnings", "outcomes")
_PREPROCESSING = (
    "Apply the EXIF rotation, put transparency on white (on black if all else is white), convert to `channels` "
    "channels, {}. The network then takes "
    "(pixel / 255 - mean) / std. model.onnx and model.pt2 do that last step themselves."
)
_BANDS = "Take the `bands` of the image, counted from 1. "
_LEVELS = "If the image has more than 8 bits, scale the range `levels` to 0..255, and clip to that. "
_TEMPERATURE = "The network's output over `temperature` gives the logits, as in model.onnx and model.pt2. "
_SOFTMAX = "The softmax of the logits gives the probabilities of `classes`."
_THRESHOLDS = (
    "An image has each class for which the sigmoid of the logit is at least that class's entry in `thresholds`."
)
_RECALL = (
    " If those of the `classes` in `decision` add up to its `threshold`, the label is the most probable of them. "
    "model.onnx and model.pt2 give that as their output `label`."
)
_ACCURACY = (
    " An image is unsure if none of them reaches the `threshold` in `decision`. model.onnx and model.pt2 give that as "
    "their output `unsure`."
)
_RESIZING = {
    "crop": "scale the shorter side to `{}` (bicubic) and crop the centre",
    "squash": "scale both sides to `{}` (bicubic)",
    "pad": "scale the longer side to `{}` (bicubic) and centre the image on a black square",
}


@dataclass(frozen=True)
class StoredModel:
    weights: Path
    card: ModelCard
    code: SourceCode | None
    """That of the user's builder, as it was when the weights were trained."""
    history: Mapping[str, Any]
    """The `warnings` and the `training` of model.json, and the `outcomes` of a decision rule."""
    base_weights: Path | None = None
    """The sweep's copy of the pretrained weights, if `weights` holds only the tensors that differ from them."""
    int8_file: Path | None = None
    """The quantised ONNX file that gives the model's logits, if it has one."""
    sweep_folder: Path | None = None
    seen_test_rows: Sequence[int] = ()
    """Those that its sweep's test has left out, since the model has seen other shots of them."""

    @classmethod
    def at(cls, weights: Path) -> "StoredModel":
        """Takes a weights file, or a folder that was downloaded from MLflow and has one somewhere inside."""
        if weights.is_dir():
            weights = next(weights.rglob(WEIGHTS), weights / WEIGHTS)
        header = read_header(weights) or {}
        if CARD_KEY not in header:
            raise InputError(f"{weights} is damaged, or is not a model that hpo wrote. Export it again.")
        if not matches_checksum(weights, header):
            raise InputError(f"{weights} is damaged: it does not match its checksum. Export or copy it again.")
        card = ModelCard.from_json(header[CARD_KEY])
        described = description_in(weights.parent).items()
        history: dict[str, Any] = {"training": None, "warnings": []}
        history |= {key: value for key, value in described if key in _HISTORY}
        if card.base_weights is not None:
            base = weights.resolve().parent.parent.parent / base_weights_name(card.base_weights)
            if not has_digest(base, card.base_weights):
                raise InputError(
                    f"{weights} holds only the trained layers, and the pretrained ones in {base} are missing or "
                    "damaged. Running the sweep again restores them. `hpo export` writes a model that stands alone."
                )
            return cls(weights, card, None, history, base)
        int8_file = weights.with_name(ONNX) if card.int8_digest else None
        if int8_file and sha256_of(int8_file) != card.int8_digest:
            raise InputError(f"{int8_file} is this model's network, and is missing or damaged. Export it again.")
        code = _code_of(weights, card) if is_builder(card.config["model"]) else None
        return cls(weights, card, code, history, int8_file=int8_file)

    def as_validated(self) -> "StoredModel":
        """A trial's model with the head that has not seen the validation images, if `refit_head` has replaced that."""
        if not self.has_seen_val:
            return self
        return replace(self, card=replace(self.card, config={**self.card.config, "refit_head": False}))

    def tensors(self, load: Callable[[Path], dict[str, T]]) -> dict[str, T]:
        """The network's tensors in the weights file, and those that tell unfamiliar images."""
        stored = load(self.weights)
        tensors = {name: each for name, each in stored.items() if not name.startswith((VALIDATED, CROSS_VALIDATED))}
        return tensors if self.has_seen_val else tensors | with_prefix(stored, VALIDATED)

    def assets(self) -> ModelAssets:
        if self.base_weights and (key := weights_key(self.card.config)):
            return ModelAssets(pretrained={key: PretrainedWeights(self.base_weights, str(self.card.base_weights))})
        return ModelAssets({self.card.config["model"]: self.code} if self.code else {})

    def split_record(self) -> SplitRecord | None:
        """The record of the images that the model was trained on, from its export or its sweep, if it has one."""
        file = (self.sweep_folder or self.weights.parent) / SPLIT
        return SplitRecord.read(file).with_seen(self.seen_test_rows) if file.is_file() else None

    @property
    def has_seen_val(self) -> bool:
        """Whether the model was fitted to its sweep's validation images too."""
        return bool(self.card.config.get("refit_head"))

    @property
    def warnings(self) -> list[str]:
        """What a reader of the model's scores should know, as its sweep or its export says."""
        return list(self.history["warnings"])

    @property
    def trial_number(self) -> int:
        """Only a model that has a `sweep_folder` has one."""
        return int(self.weights.parent.name)

    def copy_to(self, folder: Path, footprint: Mapping[str, Any] | None = None) -> None:
        """Writes the model's files. The README.md also tells how to load any others that the folder has by then."""
        from hpo.inference.readme import README, render_readme

        card = replace(self.card, base_weights=None)
        is_unchanged = card == ModelCard.from_json((read_header(self.weights) or {})[CARD_KEY])
        if is_unchanged and not self.has_seen_val:
            shutil.copyfile(self.weights, folder / WEIGHTS)
        else:
            tensors = safetensors.numpy.load_file(self.base_weights) if self.base_weights else {}
            tensors |= self.tensors(safetensors.numpy.load_file)
            content = safetensors.numpy.save(tensors, {CARD_KEY: card.to_json(), **BLANK_CHECKSUM})
            (folder / WEIGHTS).write_bytes(with_checksum(content))
        resizing = _RESIZING[card.resize].format("decoded_size" if card.decoded_size else "image_size")
        resizing += ", then scale that square to `image_size` (bicubic)" if card.decoded_size else ""
        description = {
            **json.loads(card.to_json()),
            "preprocessing": _BANDS * bool(card.bands) + _LEVELS * bool(card.levels) + _PREPROCESSING.format(resizing),
            "postprocessing": _TEMPERATURE * (card.temperature != 1) + (_THRESHOLDS if card.thresholds else _SOFTMAX),
            **({"footprint": footprint} if footprint else {}),
            **self.history,
        }
        if card.decision:
            description["postprocessing"] += _RECALL if card.decision.classes else _ACCURACY
            description["decision"]["promise"] = str(card.decision)
        texts = {
            CARD: json.dumps(description, indent=2, ensure_ascii=False) + "\n",
            README: render_readme(description, [file.name for file in folder.iterdir()]),
        }
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        if record := self.split_record():
            (folder / SPLIT).write_bytes(record.without_names().to_bytes())
        if self.code is not None:
            self.code.write_to(folder)


def description_in(folder: Path) -> dict[str, Any]:
    """Empty if the folder has no readable model.json. The model itself does without that file."""
    try:
        return dict(json.loads((folder / CARD).read_bytes()))
    except (OSError, ValueError):
        return {}


def _code_of(weights: Path, card: ModelCard) -> SourceCode:
    """Finds the builder's files beside the weights or in their sweep. A card of format 1 has no digest of them."""
    main = builder_file(card.config["model"])
    names = card.code_files or ([main.name] if main else [])
    if any(name.startswith("/") or ".." in name.split("/") for name in names):
        raise InputError(f"{weights} names files outside its folder, so it is not a model that hpo wrote.")
    in_sweep = weights.parent.parent.parent / (f"{CODE}/{card.code_digest}" if card.code_digest else BUILDERS)
    folders = [folder for folder in (weights.parent, in_sweep) if all((folder / name).is_file() for name in names)]
    if not folders:
        raise InputError(f"{weights} was built by {', '.join(names)}, which is missing. Put that beside it.")
    for folder in folders:
        code = SourceCode({name: (folder / name).read_bytes() for name in names}, (folder,) if names else ())
        if card.code_digest in (None, code.digest):
            return code
    raise InputError(
        f"The code in {folders[0]} ({', '.join(names)}) is not the one that trained {weights.name}, so the model would "
        "not have its score. Restore it, or export the model again."
    )


def base_weights_name(sha256: str) -> str:
    """The path of a sweep's copy of some pretrained weights, relative to its folder."""
    return f"{BACKBONES}/{sha256[:16]}.safetensors"
