"""Scores a network on a split, and measures what it costs to use."""

import base64
import io
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpo.core.trial import SAMPLE_SIZES, Evaluation, Result
from hpo.datasets.decoding import from_array
from hpo.datasets.image_set import Labels
from hpo.inference.scores import Probabilities, choose_thresholds, cross_validated_predictions, predictions_of, score
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.losses import image_losses, probabilities_of
from hpo.models.network import measure
from hpo.training.batch_loader import BatchLoader
from hpo.training.inputs import Inputs, predict
from hpo.training.model import Model

_MISTAKES_KEPT = 24
_THUMBNAIL_SIDE = 96
_WARM_UP_PASSES = 3
_PASSES = 30
_ENOUGH_SECONDS = 1.0

IsEnough = Callable[[int, Callable[[], Evaluation]], bool]
"""Takes the number of images that have been evaluated, and a function that scores them."""


def evaluation_order(loader: BatchLoader, split: str, *, shuffle: bool) -> Tensor:
    rows = loader.rows(split)
    if not shuffle:
        return rows
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def evaluate(
    model: Model,
    inputs: Inputs,
    split: str,
    *,
    detailed: bool = False,
    is_enough: IsEnough | None = None,
    shuffle: bool = False,
) -> Evaluation:
    """Scores the model on one split.

    A multi-label model is tested with the thresholds in its card. A validation chooses them anew, and scores each
    image by thresholds that were chosen without it.

    Args:
        detailed: Adds `mistakes` to the details: the most confident errors, each with its label, prediction,
            probability and image as base64 PNG. In a multi-label set, it has the one class that was most wrong, as
            the label if that was missed and else as the prediction, and None for the other.
        is_enough: Asked after each batch. If it returns True, only the images so far are scored.
        shuffle: Takes the images in a fixed random order, so that those so far are a fair sample of the split.
            For the validation split, the details then have `samples`: the metrics at each of `SAMPLE_SIZES`.
    """
    loader, is_test = model.loader, split != "val"
    rows, done = evaluation_order(loader, split, shuffle=shuffle), 0
    thresholds = model.card.thresholds if is_test else None
    is_multi_label, parts = loader.images.multi_label, list[tuple[Tensor, ...]]()

    def columns() -> list[Any]:
        return [torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]

    def score_so_far() -> Evaluation:
        losses, probabilities, labels = columns()
        used, predicted = thresholds, None
        if is_multi_label and not thresholds:
            used = choose_thresholds(probabilities, labels)
            predicted = cross_validated_predictions(probabilities, labels)

        def score_first(images: int) -> Evaluation:
            loss = float(losses[:images].mean(dtype=float))
            given = None if predicted is None else predicted[:images]
            return score(probabilities[:images], labels[:images], loss, used, given)

        evaluation = replace(score_first(len(labels)), cut_short=len(labels) < len(rows))
        if is_test or not shuffle:
            return evaluation
        samples = [score_first(images).metrics for images in SAMPLE_SIZES if images <= len(labels)]
        return replace(evaluation, details={**evaluation.details, "samples": samples})

    model.network.eval()
    # The test is run in fp32, as `predict` and an exported model are, so that they reproduce its score.
    for batch, logits in predict(model, inputs, rows, torch.float32 if is_test else model.dtype):
        labels = loader.labels_of(batch)
        parts.append((image_losses(logits, labels), probabilities_of(logits, multi_label=is_multi_label), labels))
        done += len(batch)
        if is_enough is not None and is_enough(done, score_so_far):
            break

    evaluation = score_so_far()
    if not detailed:
        return evaluation
    _, probabilities, all_labels = columns()
    worst = islice(_mistakes(probabilities, all_labels, evaluation.details.get("thresholds")), _MISTAKES_KEPT)
    mistakes = [mistake | {"png": _thumbnail(loader, int(rows[index]))} for index, mistake in worst]
    return replace(evaluation, details={**evaluation.details, "mistakes": mistakes})


def validation_result(val: Evaluation, metric: str | None) -> Result:
    """A result that has only the validation's scores. `metric` is the sweep's, by which it is compared with others."""
    metrics = {f"val_{name}": value for name, value in val.metrics.items()}
    samples = val.details.get("samples", ()) if metric else ()
    return Result(
        epoch=0,
        metrics=metrics | ({"val_images": val.samples} if val.cut_short else {}),
        seconds=0,
        finished_at=time.time(),
        unvalidated=not val.samples,
        sample_size=val.samples if val.cut_short else None,
        sample_scores=tuple(sample.get(str(metric).removeprefix("val_")) for sample in samples),
    )


def _mistakes(
    probabilities: Probabilities, labels: Labels, thresholds: Sequence[float] | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each wrong image's position and its error, the most confident first."""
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


def _thumbnail(loader: BatchLoader, row: int) -> str:
    image = from_array(loader.images.pixels[np.array([row])][0])
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


def measure_cost(name: str, network: nn.Module, card: ModelCard, assets: ModelAssets, device: torch.device) -> float:
    if name == "latency_ms":
        return _latency_ms(network, card, device)
    # As a constraint counts it, so that the two agree.
    return measure(card, replace(assets, pretrained={}), name)


@torch.no_grad()
def _latency_ms(network: nn.Module, card: ModelCard, device: torch.device) -> float:
    """The median time for one image, in fp32."""
    network.eval()
    image = torch.zeros(1, len(card.mean), card.image_size, card.image_size, device=device)
    seconds: list[float] = []
    while len(seconds) < _WARM_UP_PASSES + _PASSES and sum(seconds[_WARM_UP_PASSES:]) < _ENOUGH_SECONDS:
        started = time.perf_counter()
        network(image).cpu()  # The copy waits for a GPU.
        seconds.append(time.perf_counter() - started)
    return 1000 * median(seconds[_WARM_UP_PASSES:])
