"""Scores a network on a split."""

import base64
import io
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpo.data.augment import augment
from hpo.data.decoding import from_array
from hpo.data.feed import Feed
from hpo.domain.trial import Evaluation
from hpo.training.precision import autocast

_MISTAKES_KEPT = 24
_THUMBNAIL_SIDE = 96


@torch.no_grad()
def evaluate(
    classifier: nn.Module, feed: Feed, split: str, *, batch_size: int, dtype: torch.dtype, detailed: bool = False
) -> Evaluation:
    """`classifier` takes raw pixels. `detailed` adds the confusion counts and the worst mistakes."""
    classifier.eval()
    parts = []
    for rows in feed.rows(split).split(batch_size):
        pixels, labels = feed.batch(rows)
        with autocast(feed.device, dtype):
            logits = classifier(augment(pixels, "none")).float()
        parts.append((F.cross_entropy(logits, labels, reduction="none"), *logits.softmax(dim=1).max(dim=1), labels))
    losses, confidence, predicted, labels = (torch.cat(column).cpu() for column in zip(*parts, strict=True))

    evaluation = score(labels, predicted, float(losses.double().mean()))
    if not detailed:
        return evaluation
    pairs, counts = torch.stack([labels, predicted], dim=1).unique(dim=0, return_counts=True)
    wrong = (labels != predicted).nonzero().flatten()
    worst = wrong[confidence[wrong].argsort(descending=True, stable=True)][:_MISTAKES_KEPT]
    mistakes: list[dict[str, Any]] = [
        {
            "label": int(labels[i]),
            "predicted": int(predicted[i]),
            "probability": float(confidence[i]),
            "png": _thumbnail(feed, int(feed.images.splits[split][i])),
        }
        for i in worst.tolist()
    ]
    return replace(evaluation, confusion=torch.column_stack([pairs, counts]).tolist(), mistakes=mistakes)


def score(labels: Tensor, predicted: Tensor, loss: float) -> Evaluation:
    """Balanced accuracy averages over the classes present; F1 over those present or predicted."""
    classes = int(max(labels.max(), predicted.max())) + 1
    actual, claimed, right = (
        x.bincount(minlength=classes).double() for x in (labels, predicted, labels[labels == predicted])
    )
    return Evaluation(
        loss=loss,
        accuracy=float(right.sum() / len(labels)),
        balanced_accuracy=float((right / actual).nanmean()),
        f1=float((2 * right / (actual + claimed)).nanmean()),
        images=len(labels),
    )


def _thumbnail(feed: Feed, row: int) -> str:
    image = from_array(feed.images.pixels[np.array([row])][0])
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()
