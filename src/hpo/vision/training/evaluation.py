"""Scores a network on a split, and measures what it costs to use."""

import base64
import io
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpo.core.trial import Evaluation
from hpo.models.card import ModelAssets, ModelCard
from hpo.vision.data.batch_loader import BatchLoader
from hpo.vision.data.decoding import from_array
from hpo.vision.training.device import autocast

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
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).to(rows.device)]


@torch.no_grad()
def evaluate(
    predict: Callable[[Tensor], Tensor],
    loader: BatchLoader,
    split: str,
    *,
    batch_size: int,
    dtype: torch.dtype,
    detailed: bool = False,
    is_enough: IsEnough | None = None,
    shuffle: bool = False,
) -> Evaluation:
    """Scores `predict`, which maps rows of the dataset to logits, on one split.

    Args:
        detailed: Adds two details. `confusion` has [true class, predicted class, count] for each pair that occurs.
            `mistakes` has the most confident errors, each with its label, prediction, probability and image as base64
            PNG.
        is_enough: Asked after each batch. If it returns True, only the images so far are scored.
        shuffle: Takes the images in a fixed random order, so that those so far are a fair sample of the split.
    """
    rows, done = evaluation_order(loader, split, shuffle=shuffle), 0
    parts: list[tuple[Tensor, ...]] = []

    def columns() -> list[Tensor]:
        return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]

    def score_so_far() -> Evaluation:
        losses, _, predicted, labels = columns()
        return replace(score(labels, predicted, float(losses.double().mean())), cut_short=len(labels) < len(rows))

    for batch in rows.split(batch_size):
        labels = loader.labels_of(batch)
        with autocast(loader.device, dtype):
            logits = predict(batch).float()
        parts.append((F.cross_entropy(logits, labels, reduction="none"), *logits.softmax(dim=1).max(dim=1), labels))
        done += len(batch)
        if is_enough is not None and is_enough(done, score_so_far):
            break

    evaluation = score_so_far()
    if not detailed:
        return evaluation
    _, confidence, predicted, labels = columns()
    pairs, counts = torch.stack([labels, predicted], dim=1).unique(dim=0, return_counts=True)
    wrong = (labels != predicted).nonzero().flatten()
    worst = wrong[confidence[wrong].argsort(descending=True, stable=True)][:_MISTAKES_KEPT]
    mistakes: list[dict[str, Any]] = [
        {
            "label": int(labels[i]),
            "predicted": int(predicted[i]),
            "probability": float(confidence[i]),
            "png": _thumbnail(loader, int(rows[i])),
        }
        for i in worst.tolist()
    ]
    return replace(
        evaluation, details={"confusion": torch.column_stack([pairs, counts]).tolist(), "mistakes": mistakes}
    )


def score(labels: Tensor, predicted: Tensor, loss: float) -> Evaluation:
    """Balanced accuracy averages over the classes present; F1 over those present or predicted."""
    classes = int(max(labels.max(), predicted.max())) + 1
    actual, claimed, right = (
        x.bincount(minlength=classes).double() for x in (labels, predicted, labels[labels == predicted])
    )
    metrics = {
        "loss": loss,
        "accuracy": float(right.sum() / len(labels)),
        "balanced_accuracy": float((right / actual).nanmean()),
        "f1": float((2 * right / (actual + claimed)).nanmean()),
    }
    return Evaluation(metrics, samples=len(labels))


def _thumbnail(loader: BatchLoader, row: int) -> str:
    image = from_array(loader.images.pixels[np.array([row])][0])
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


def measure_cost(name: str, network: nn.Module, card: ModelCard, assets: ModelAssets, device: torch.device) -> float:
    if name == "latency_ms":
        return _latency_ms(network, card, device)
    from hpo.vision.network import measure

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
