"""Exports a trained model as a self-contained folder, optionally with an ONNX or a torch.export file."""

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from hpo.core.errors import HpoError, InputError, missing_extra
from hpo.inference.model_folder import CARD, ONNX, PT2, WEIGHTS, StoredModel
from hpo.inference.readme import FIRST_LINE, README
from hpo.models.card import CARD_KEY, ModelCard
from hpo.storage.exporting import is_vacant, write_export
from hpo.storage.files import read_header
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
        if format != "safetensors":
            {"onnx": _write_onnx, "pt2": _write_pt2}[format](model, folder)
        model.copy_to(folder)
        if _has_users_readme(destination):
            (folder / README).rename(folder / _CARD_BESIDE_USERS_README)

    paths = write_export(destination, write, stale=OPTIONAL_FILES)
    return [str(path) for path in paths if (destination / path).is_file()]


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
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime's official builds send usage data to Microsoft.
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  torch's exporter needs it.
    except ImportError:
        raise missing_extra("--format onnx", "onnx") from None
    import torch

    module, pixels = _module_and_example(model)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                module, (pixels[:2],), input_names=["pixels"], output_names=["logits"], dynamic_shapes=({0: "batch"},)
            )
        except torch.onnx.OnnxExporterError as error:
            raise HpoError(f"torch cannot export this model to ONNX: {error.__cause__ or error}") from None
    assert program is not None
    program.model.metadata_props.update(_metadata(model.card))
    program.save(folder / ONNX)
    session = onnxruntime.InferenceSession(folder / ONNX, providers=["CPUExecutionProvider"])

    def run(batch: "Tensor") -> "Tensor":
        return torch.from_numpy(session.run(None, {"pixels": batch.numpy()})[0])

    _require_same_logits(run, module, pixels, "onnxruntime")


def _write_pt2(model: StoredModel, folder: Path) -> None:
    import torch

    module, pixels = _module_and_example(model)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.export.export(
                module, (pixels[:2].clone(),), dynamic_shapes=({0: torch.export.Dim("batch")},)
            )
        except Exception as error:  # Tracing runs the model's own code, which may fail in any way.
            raise HpoError(f"torch cannot export this model to pt2: {error}") from None
        torch.export.save(program, folder / PT2, extra_files=_metadata(model.card))
        _require_same_logits(torch.export.load(folder / PT2).module(), module, pixels, PT2)


def _module_and_example(model: StoredModel) -> tuple["nn.Module", "Tensor"]:
    """The model from pixels to calibrated logits, and a batch of three random images."""
    import torch

    from hpo.inference.classifier import Classifier

    shape = 3, model.card.channels, model.card.image_size, model.card.image_size
    pixels = 255 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return Classifier(model).module.requires_grad_(False), pixels


def _metadata(card: ModelCard) -> dict[str, str]:
    lists = {"classes": card.classes, "thresholds": card.thresholds}
    return {name: json.dumps(values) for name, values in lists.items() if values}


def _require_same_logits(
    exported: Callable[["Tensor"], "Tensor"], module: "nn.Module", pixels: "Tensor", runtime: str
) -> None:
    for batch in (pixels[:1], pixels):  # Batch sizes 1 and 3, since the export traced size 2.
        expected, found = module(batch), exported(batch)
        if not found.allclose(expected, rtol=1e-3, atol=1e-3 * max(1.0, float(expected.abs().max()))):
            difference = float((found - expected).abs().max())
            raise HpoError(f"In {runtime} the logits differ from torch's by {difference:.2g}, so nothing was written.")
