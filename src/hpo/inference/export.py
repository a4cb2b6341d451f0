"""Exports a trained model as a self-contained folder, optionally with an ONNX file."""

import contextlib
import io
import json
import logging
import os
import warnings
from pathlib import Path

from hpo.core.errors import HpoError, InputError, missing_extra
from hpo.inference.model_folder import CARD, ONNX, WEIGHTS, StoredModel
from hpo.models.card import CARD_KEY
from hpo.storage.exporting import is_vacant, write_export
from hpo.storage.files import read_header
from hpo.storage.folder import SPLIT

OPTIONAL_FILES = (ONNX, f"{ONNX}.data", SPLIT)
"""The files that only some exports have. Those of an earlier export are removed, since they are another model's."""


def export(model: StoredModel, destination: Path, *, onnx: bool) -> list[str]:
    """Writes the model's files to `destination`, and returns their names.

    `destination` must be new, empty, or an earlier export. In an earlier export the model's files are replaced, and
    any other files are kept. If the export fails, `destination` stays as it was.
    """
    require_replaceable(destination)

    def write(folder: Path) -> None:
        model.copy_to(folder)
        if onnx:
            _write_onnx(model, folder / ONNX)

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


def _write_onnx(model: StoredModel, path: Path) -> None:
    """Exports the model to ONNX, and checks that onnxruntime computes the same logits as torch."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime's official builds send usage data to Microsoft.
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  torch's exporter needs it.
    except ImportError:
        raise missing_extra("--format onnx", "onnx") from None
    import torch

    from hpo.inference.classifier import Classifier

    module, card = Classifier(model).module, model.card
    pixels = 255 * torch.rand(
        3, card.channels, card.image_size, card.image_size, generator=torch.Generator().manual_seed(0)
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                module, (pixels[:2],), input_names=["pixels"], output_names=["logits"], dynamic_shapes=({0: "batch"},)
            )
        except torch.onnx.OnnxExporterError as error:
            raise HpoError(f"torch cannot export this model to ONNX: {error.__cause__ or error}") from None
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(card.classes)
    if card.thresholds:
        program.model.metadata_props["thresholds"] = json.dumps(card.thresholds)
    program.save(path)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch in (pixels[:1], pixels):  # Batch sizes 1 and 3, since the export traced size 2.
        with torch.no_grad():
            expected = module(batch)
        found = torch.from_numpy(session.run(None, {"pixels": batch.numpy()})[0])
        if not torch.allclose(found, expected, rtol=1e-3, atol=1e-3 * max(1.0, float(expected.abs().max()))):
            difference = float((found - expected).abs().max())
            raise HpoError(
                f"In onnxruntime the logits differ from torch's by {difference:.2g}, so nothing was written."
            )
