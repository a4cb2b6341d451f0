"""A model that stands alone: its weights, its card, and its builder if that is the user's."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hpo.core.errors import InputError
from hpo.core.files import read_header
from hpo.core.secrets import redact
from hpo.core.task import VISION
from hpo.models.card import CARD_KEY, ModelAssets, ModelCard, builder_file
from hpo.storage.folder import BUILDERS, StrPath, find_sweep

WEIGHTS = "model.safetensors"
CARD = "model.json"
ONNX = "model.onnx"
_PREPROCESSING = (
    "Apply the EXIF rotation, put transparency on white, convert to `channels` channels, scale the shorter side to "
    "`image_size` (bicubic) and crop the centre. The network then takes (pixel / 255 - mean) / std. model.onnx "
    "does that last step itself."
)


@dataclass(frozen=True)
class StoredModel:
    weights: Path
    card: ModelCard
    builder: Path | None

    @classmethod
    def at(cls, weights: Path) -> "StoredModel":
        """Takes a weights file, or a folder that was downloaded from MLflow and has one somewhere inside."""
        if weights.is_dir():
            weights = next(weights.rglob(WEIGHTS), weights / WEIGHTS)
        header = read_header(weights) or {}
        if CARD_KEY not in header:
            raise InputError(f"{weights} is damaged, or is not a model that hpo wrote. Export it again.")
        card = ModelCard.from_json(header[CARD_KEY])
        if (file := builder_file(card.config["model"])) is None:
            return cls(weights, card, None)
        for folder in (weights.parent, weights.parent.parent.parent / BUILDERS):
            if (folder / file.name).is_file():
                return cls(weights, card, folder / file.name)
        raise InputError(f"{weights} was built by {file.name}, which is missing. Put that file beside it.")

    def assets(self) -> ModelAssets:
        if self.builder is None:
            return ModelAssets()
        return ModelAssets({self.builder.name: self.builder.read_bytes()}, search_path=(str(self.builder.parent),))

    def copy_to(self, folder: Path) -> None:
        shutil.copyfile(self.weights, folder / WEIGHTS)
        readable = {**json.loads(self.card.to_json()), "preprocessing": _PREPROCESSING}
        text = json.dumps(readable, indent=2, ensure_ascii=False) + "\n"
        (folder / CARD).write_text(text, encoding="utf-8", errors="backslashreplace")
        if self.builder is not None:
            shutil.copyfile(self.builder, folder / self.builder.name)


@contextmanager
def found_model(place: StrPath, trial: int | None = None) -> Iterator[StoredModel]:
    """Takes an exported folder, a weights file, or a sweep, which gives its best model so far or else `trial`'s.

    The model's files last until the block ends.
    """
    path = Path(place).expanduser().absolute()
    for weights in (path, path / WEIGHTS):
        if weights.is_file() and trial is None:
            yield StoredModel.at(weights)
            return

    try:
        find_sweep(place)
    except InputError as error:
        if trial is not None:
            raise
        raise InputError(f"There is no exported model at {place}. {error}") from None
    # Imported here, so that serving an exported model needs none of the libraries that read a sweep.
    from hpo.results.sweep import found_checkpoint

    with found_checkpoint(place, trial) as (task, checkpoint):
        yield stored_model(place, task, checkpoint)


def stored_model(place: StrPath, task: str, checkpoint: Path) -> StoredModel:
    """The model in a checkpoint of a sweep whose task is of the kind `task`. `place` is how the user named it."""
    if task != VISION:
        raise InputError(
            f"{place} trained your own function, and hpo does not load its checkpoints. "
            "Copy the best one with `hpo export`, and load it with your own code."
        )
    return StoredModel.at(checkpoint)


@contextmanager
def model_at(place: str) -> Iterator[StoredModel]:
    """Takes whatever `found_model` does, or an MLflow URI, whose model lasts until the block ends."""
    from hpo.tracking.fetching import download_checkpoint, is_mlflow_uri

    if is_mlflow_uri(place):
        with download_checkpoint(place, None) as (task, folder):
            yield stored_model(redact(place), task, folder)
    else:
        with found_model(place) as model:
            yield model
