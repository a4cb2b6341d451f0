"""Temperature scaling (Guo et al., 2017), and how well probabilities agree with how often a model is right."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpo.datasets.arrays import Labels
from hpo.inference.scores import Probabilities
from hpo.models.card import ModelCard
from hpo.models.losses import image_losses

_COARSE_STEPS, _FINE_STEPS = 2 ** np.linspace(-3, 3, 13), 2 ** np.linspace(-0.4, 0.4, 9)
_LEAST_GAIN = 1.92
"""In log-likelihood, over all images. One more parameter gains this much by chance one time in twenty."""
_MOST_CELLS = 500_000
_BINS, _CLASSES_WITH_A_CURVE = 10, 8
_PASSED_OVER = (0.1, 0.25, 0.5)


class Temperature(nn.Module):
    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, logits: Tensor) -> Tensor:
        return logits / self.temperature


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor of the logits that makes these held-out labels most likely, or 1 if it is not clearly better."""
    stride = 1 + logits.numel() // _MOST_CELLS
    logits, labels = logits[::stride].cpu(), labels[::stride].cpu()
    # As in Platt scaling. Otherwise a few images that are all right would call for certainty.
    smoothing = 2 / (len(labels) + 2)

    def loss(temperature: float) -> float:
        return float(image_losses(logits / temperature, labels, smoothing).sum()) * labels[0].numel()

    best = float(min(min(_COARSE_STEPS, key=loss) * _FINE_STEPS, key=loss))
    return round(best, 3) if loss(1) - loss(best) > _LEAST_GAIN else 1.0


def calibrated(card: ModelCard, temperature: float) -> ModelCard:
    """The card with this temperature. A multi-label model's thresholds move with it, so that no label changes."""
    if not card.thresholds or temperature == 1:
        return replace(card, temperature=temperature)
    thresholds = (torch.tensor(card.thresholds, dtype=torch.float64).logit() / temperature).sigmoid()
    return replace(card, temperature=temperature, thresholds=thresholds.tolist())


def reliability(probabilities: Probabilities, labels: Labels) -> dict[str, Any]:
    """Compares the probability of each prediction with its outcome. Each label of a multi-label model is one.

    Returns:
        `error`, the expected calibration error. `mean_probability`. `bins`, with the `predictions`, their mean
        `probability` and their `accuracy` in each tenth of the probabilities that has any. `selective`, with the
        `accuracy` once a fraction of the least sure predictions is `passed_over`, and the lowest `probability` left.
    """
    if labels.ndim > 1:
        confidence = np.maximum(probabilities, 1 - probabilities).ravel().astype(float)
        is_right = ((probabilities >= 0.5) == labels).ravel()
    else:
        confidence, is_right = probabilities.max(axis=1).astype(float), probabilities.argmax(axis=1) == labels
    numbers = np.minimum(_BINS - 1, confidence * _BINS).astype(int)
    bins = [
        {"predictions": int(own.sum()), "probability": confidence[own].mean(), "accuracy": is_right[own].mean()}
        for own in (numbers == number for number in np.unique(numbers))
    ]
    order = confidence.argsort(kind="stable")
    kept = {fraction: order[int(fraction * len(order)) :] for fraction in _PASSED_OVER}
    return {
        "error": sum(each["predictions"] * abs(each["probability"] - each["accuracy"]) for each in bins) / len(order),
        "mean_probability": confidence.mean(),
        "bins": bins,
        "selective": [
            {"passed_over": fraction, "probability": confidence[rest[0]], "accuracy": is_right[rest].mean()}
            for fraction, rest in kept.items()
        ],
    }


def trade_offs(probabilities: Probabilities, labels: Labels) -> dict[str, Any]:
    """The curves along which a single-label model's decision rule can move, each as its x and its y values.

    Returns:
        `unsure`, the accuracy on the rest against the share of the least sure images that is passed over. `recall`,
        with each `label` of the classes that are missed most often: its false alarms against its recall.
    """
    predicted, shares = probabilities.argmax(axis=1), np.linspace(0, 0.9, 19)
    is_right = (predicted == labels)[probabilities.max(axis=1).argsort(kind="stable")]
    accuracies = [float(is_right[int(share * len(labels)) :].mean()) for share in shares]
    classes = sorted(np.unique(labels).tolist(), key=lambda label: (predicted[labels == label] == label).mean())
    curves = []
    for label in classes[:_CLASSES_WITH_A_CURVE] if len(classes) > 1 else ():
        own, others = probabilities[labels == label, label], probabilities[labels != label, label]
        thresholds = np.unique(np.quantile(own, [0, 0.01, 0.02, 0.035, *shares[1:11]], method="lower"))[:, None]
        recall, false_alarms = ((each >= thresholds).mean(axis=1).round(4).tolist() for each in (own, others))
        curves.append({"label": label, "x": recall, "y": false_alarms})
    return {"unsure": {"x": shares.round(2).tolist(), "y": np.round(accuracies, 4).tolist()}, "recall": curves}
