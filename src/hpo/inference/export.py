"""Exports a trained model as a self-contained folder, optionally with an ONNX or a torch.export file."""

import json
import shutil
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpo.core.errors import HpoError, InputError
from hpo.inference.footprint import Footprint
from hpo.inference.model_folder import CARD, ONNX, PT2, WEIGHTS, StoredModel
from hpo.inference.onnx_file import open_session, quantise, write_onnx
from hpo.inference.readme import FIRST_LINE, README
from hpo.inference.serving import write_mlflow_files
from hpo.models.card import CARD_KEY, ModelCard
from hpo.storage.exporting import is_vacant, write_export
from hpo.storage.files import read_header, sha256_of
from hpo.storage.folder import SPLIT

if TYPE_CHECKING:
    from torch import Tensor, nn

_CARD_BESIDE_USERS_README = "README.hpo.md"
OPTIONAL_FILES = (ONNX, f"{ONNX}.data", PT2, SPLIT, _CARD_BESIDE_USERS_README)
"""The files that only some exports have. Those of an earlier export are removed, since they are another model's."""


def export(model: StoredModel, destination: Path, *, format: str = "safetensors") -> list[str]:
    """Writes the model's files to `destination`, and returns their names.

    `destination` must be new, empty, or an earlier export. In an earlier export the model's files are replaced, and
    any other files are kept. If the export fails, `destination` stays as it was.
    """
    require_replaceable(destination)

    def write(folder: Path) -> None:
        if model.int8_file:
            shutil.copyfile(model.int8_file, folder / ONNX)
        elif format != "safetensors":
            {"onnx": _write_onnx, "pt2": _write_pt2}[format](model, folder)
        write_mlflow_files(model, folder)
        has_onnx = (folder / ONNX).exists()
        model.copy_to(folder, asdict(Footprint.of(folder / ONNX, int8=bool(model.int8_file))) if has_onnx else None)
        if _has_users_readme(destination):
            (folder / README).rename(folder / _CARD_BESIDE_USERS_README)

    paths = write_export(destination, write, stale=OPTIONAL_FILES)
    return [str(path) for path in paths if (destination / path).is_file()]


def quantised(model: StoredModel, folder: Path) -> StoredModel:
    """The model as an int8 ONNX file, which is written into `folder`."""
    _write_onnx(model, folder)
    quantise(folder / ONNX, file := folder / "int8.onnx")
    return replace(model, card=replace(model.card, int8_digest=sha256_of(file)), int8_file=file)


def require_replaceable(destination: Path) -> None:
    if not (is_vacant(destination) or _is_export(destination)):
        raise InputError(f"{destination} holds something that is not an exported model. Choose a new or empty folder.")


def _is_export(folder: Path) -> bool:
    """Whether `folder` holds a model that hpo exported.

    Other tools also write model.safetensors, so the file's header must hold a model card. If the header is damaged,
    the model.json beside it decides.
    """
    if not (folder / WEIGHTS).is_file():
        return False
    if header := read_header(folder / WEIGHTS):
        return CARD_KEY in header
    return (folder / CARD).is_file() and b'"preprocessing"' in (folder / CARD).read_bytes()


def _has_users_readme(folder: Path) -> bool:
    return (folder / README).is_file() and not (folder / README).read_bytes().startswith(FIRST_LINE.encode())


def _write_onnx(model: StoredModel, folder: Path) -> None:
    import torch

    module, pixels = _module_of(model), example_pixels(model.card)
    outputs = ["logits", "label", "unsure"] if model.card.decision else ["logits"]
    write_onnx(module, pixels[:2], folder / ONNX, outputs, metadata_of(model.card))
    session = open_session(folder / ONNX)

    def run(batch: "Tensor") -> "Tensor":
        return torch.from_numpy(session.run(["logits"], {"pixels": batch.numpy()})[0])

    _require_same_logits(run, module, pixels, "onnxruntime")


def _write_pt2(model: StoredModel, folder: Path) -> None:
    import torch

    module, pixels = _module_of(model), example_pixels(model.card)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.export.export(
                module, (pixels[:2].clone(),), dynamic_shapes=({0: torch.export.Dim("batch")},)
            )
        except Exception as error:  # Tracing runs the model's own code, which may fail in any way.
            raise HpoError(f"torch cannot export this model to pt2: {error}") from None
        torch.export.save(program, folder / PT2, extra_files=metadata_of(model.card))
        _require_same_logits(torch.export.load(folder / PT2).module(), module, pixels, PT2)


def _module_of(model: StoredModel) -> "nn.Module":
    """The model from pixels to calibrated logits or, if it has a decision rule, to the outputs of `Decide`."""
    from torch import nn

    from hpo.inference.classifier import Classifier
    from hpo.inference.decision import Decide

    module, card = Classifier(model).module.requires_grad_(False), model.card
    return nn.Sequential(module, Decide(card.decision, card.classes)).eval() if card.decision else module


def example_pixels(card: ModelCard) -> "Tensor":
    """A batch of three random images."""
    import torch

    shape = 3, card.channels, card.image_size, card.image_size
    return 255 * torch.rand(shape, generator=torch.Generator().manual_seed(0))


def metadata_of(card: ModelCard) -> dict[str, str]:
    values = {"classes": card.classes, "thresholds": card.thresholds, "decision": card.decision and vars(card.decision)}
    return {name: json.dumps(value) for name, value in values.items() if value}


def _require_same_logits(
    exported: Callable[["Tensor"], Any], module: "nn.Module", pixels: "Tensor", runtime: str
) -> None:
    for batch in (pixels[:1], pixels):  # Batch sizes 1 and 3, since the export traced size 2.
        expected, found = (each[0] if isinstance(each, tuple) else each for each in (module(batch), exported(batch)))
        if not found.allclose(expected, rtol=1e-3, atol=1e-3 * max(1.0, float(expected.abs().max()))):
            difference = float((found - expected).abs().max())
            raise HpoError(f"In {runtime} the logits differ from torch's by {difference:.2g}, so nothing was written.")
