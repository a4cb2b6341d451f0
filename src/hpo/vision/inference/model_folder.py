"""A model that stands alone: its weights, its card, and its builder if that is the user's."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from hpo.core.errors import InputError, NoResultError
from hpo.core.job import CARD_KEY
from hpo.models.card import ModelAssets, ModelCard, builder_file
from hpo.storage.checkpoints import Checkpoints, read_header
from hpo.storage.folder import BUILDERS, StrPath, find_sweep
from hpo.storage.ledger import Ledger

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


def find_model(place: StrPath, trial: int | None = None) -> StoredModel:
    """Takes an exported folder, a weights file, or a sweep, which gives its winner or else `trial`."""
    path = Path(place).expanduser().absolute()
    for weights in (path, path / WEIGHTS):
        if weights.is_file() and trial is None:
            return StoredModel.at(weights)

    try:
        folder = find_sweep(place)
    except InputError as error:
        if trial is not None:
            raise
        raise InputError(f"There is no exported model at {place}. {error}") from None
    ledger = Ledger(folder)
    if trial is not None and not 0 <= trial < len(ledger.trials):
        raise InputError(f"There is no trial {trial}. `hpo status {place}` lists them.")
    chosen = ledger.sweep.rank(ledger.trials).winner if trial is None else ledger.trials[trial]
    if chosen is None:
        raise NoResultError(f"{place} has no winner yet, since no trial is trained in full. `hpo run` continues it.")
    if (found := Checkpoints(ledger.folder).best_weights(chosen, ledger.sweep.metric)) is None:
        advice = "`hpo run` trains the winner again." if trial is None else "Only the best `keep_checkpoints` are kept."
        raise NoResultError(f"The weights of trial {chosen.number} are gone or damaged. {advice}")
    return StoredModel.at(found)
