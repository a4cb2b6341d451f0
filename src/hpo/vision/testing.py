"""The job that scores a trial's best weights on the test split, and collects what the report shows of them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import safetensors.torch
import torch
from einops import rearrange
from torch import nn

from hpo.core.job import CheckpointIO, Heartbeat, Job, Phase
from hpo.core.trial import Evaluation
from hpo.datasets.arrays import Labels
from hpo.devices.backend_flags import true_fp32
from hpo.inference.calibration import trade_offs
from hpo.inference.heat_maps import heat_map, overlay
from hpo.inference.resizing import resized
from hpo.inference.scores import Probabilities, predictions_of
from hpo.inference.uncertainty import with_uncertainty
from hpo.models.card import ModelCard, network_tensors
from hpo.models.losses import probabilities_of
from hpo.training.evaluation import compute_outputs, evaluation_order
from hpo.training.fitted_head import head_features, stratified_order
from hpo.training.hyperparameters import is_linear_probe
from hpo.training.inputs import Pixels
from hpo.training.model import Model
from hpo.vision.audit.suspects import find_suspects
from hpo.vision.pictures import THUMBNAIL_SIDE, as_jpeg, thumbnail, with_pictures
from hpo.vision.shots.at_test import PixelsToFeatures, without_seen_shots

_MISTAKES_SHOWN, _SUSPECTS_SHOWN = 24, 12
_MOST_AUDITED_IMAGES = 10_000


def run_test(job: Job, model: Model, checkpoints: CheckpointIO) -> Evaluation:
    """The details have the `mistakes` and, for a linear probe, an `audit` of the images whose features it has cached.

    Those two are left incomplete if time runs out. A replica gets neither, since no report shows it.
    """
    weights = job.objectives[0].best_weights(job.history)
    assert weights is not None
    content = checkpoints.read(weights.name)
    model.load_weights(network_tensors(safetensors.torch.load(content)))
    model.card = ModelCard.in_weights(content)  # It has the thresholds and the temperature of these weights.

    def is_out_of_time(*progress: object) -> bool:
        checkpoints.heartbeat(lambda: Heartbeat(Phase.TESTING))
        return job.deadline is not None and time.time() >= job.deadline.test_cut_at

    rows = evaluation_order(model.loader, "test", shuffle=job.deadline is not None)
    inputs = PixelsToFeatures(model) if model.loader.images.tests_for_shots else Pixels(model)
    with true_fp32():  # As `predict` and an exported model compute, so that they reproduce the score.
        outputs = compute_outputs(model, inputs, rows, torch.float32, is_out_of_time)
    details: dict[str, Any] = {"temperature": model.card.temperature, "mistakes": []}
    if model.loader.images.tests_for_shots:
        outputs, details["other_shots"] = without_seen_shots(job, model, outputs, is_out_of_time)
    outputs, thresholds = replace(outputs, logits=outputs.logits / model.card.temperature), model.card.thresholds
    probabilities = probabilities_of(outputs.logits, multi_label=thresholds is not None).cpu().numpy()
    labels, groups = outputs.labels.cpu().numpy(), model.loader.groups_of(outputs.rows).cpu().numpy()
    test = with_uncertainty(outputs.score(thresholds), probabilities, labels, groups)

    if job.is_replica:
        return replace(test, details={**test.details, **details})
    if thresholds is None:
        details["trade_offs"] = trade_offs(probabilities, labels)
    for index, mistake in islice(_mistakes(probabilities, labels, thresholds), _MISTAKES_SHOWN):
        row = int(outputs.rows[index])
        details["mistakes"].append(mistake | {"row": row, "jpeg": thumbnail(model.loader.images, row)})
    if model.pretrained and is_linear_probe(model.config) and not is_out_of_time():
        details["audit"] = _audit(model)
    _add_heat_maps(model, details["mistakes"], is_out_of_time)
    return replace(test, details={**test.details, **details})


def _mistakes(
    probabilities: Probabilities, labels: Labels, thresholds: Sequence[float] | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each wrong image's position and its error, the most confident first.

    In a multi-label set, an error has the one class that was most wrong: as the `label` if it was missed, and else as
    the `predicted` one. The other is None.
    """
    predicted = predictions_of(probabilities, thresholds)
    if thresholds:
        errors = (predicted != labels) * abs(probabilities - labels)
    else:
        errors = (predicted != labels)[:, None] * probabilities
    confidence = errors.max(axis=1)
    for index in np.argsort(-confidence, kind="stable")[: np.count_nonzero(confidence)].tolist():
        worst = int(errors[index].argmax())
        pair = (
            (int(labels[index]), worst) if not thresholds else (worst, None) if labels[index, worst] else (None, worst)
        )
        yield index, {"label": pair[0], "predicted": pair[1], "probability": float(probabilities[index, worst])}


def _add_heat_maps(model: Model, mistakes: list[dict[str, Any]], is_out_of_time: Callable[[], bool]) -> None:
    module = nn.Sequential(model.normalise, model.network)
    for mistake in mistakes:
        if is_out_of_time():
            return
        pixels = model.loader.batch(torch.tensor([mistake["row"]]))
        image = rearrange(resized(pixels, model.card.image_size), "1 h w c -> c h w")
        try:
            heat = heat_map(module, image, mistake["label" if mistake["predicted"] is None else "predicted"])
        except RuntimeError:  # A user's model may have no gradient in eval mode. Its score must not be lost for that.
            return
        mistake["heat_map"] = as_jpeg(overlay(pixels[0].cpu().numpy(), heat, THUMBNAIL_SIDE))


def _audit(model: Model) -> dict[str, Any] | None:
    frozen, loader = head_features(model), model.loader
    orders = evaluation_order(loader, "val", shuffle=True), stratified_order(loader.images)
    rows = torch.cat([order[: frozen.count_cached(order)] for order in orders])[:_MOST_AUDITED_IMAGES]
    if len(rows) < 2:
        return None
    suspects = find_suspects(loader.images, rows.numpy(), frozen.take(rows)[0].cpu())
    return {"images": len(rows), **with_pictures(loader.images, suspects, _SUSPECTS_SHOWN)}
