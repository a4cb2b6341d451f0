"""The loss and the probabilities of a classifier's logits: softmax for one label, and a sigmoid each for several."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpo.datasets.image_set import ImageSet


def image_losses(logits: Tensor, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None) -> Tensor:
    """Each image's cross-entropy or, if `labels` is a matrix, its mean binary cross-entropy over the classes."""
    if labels.ndim == 1:
        losses = F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
        return losses if class_weights is None else losses * class_weights[labels]
    losses = F.binary_cross_entropy_with_logits(logits, labels * (1 - smoothing) + smoothing / 2, reduction="none")
    return (losses if class_weights is None else losses * cell_weights(labels, class_weights)).mean(dim=1)


def cell_weights(labels: Tensor, class_weights: Tensor) -> Tensor:
    """The weight of each cell of a multi-label matrix. A class's weight is that of having it against lacking it."""
    return 1 + labels * (class_weights - 1)


def balanced_weights(images: ImageSet) -> Tensor:
    """The weights of `class_weights: balanced`."""
    counts = images.counts("train").clip(min=1)
    others = (len(images.splits["train"]) - counts).clip(min=1) if images.multi_label else counts.mean()
    return torch.tensor(others / counts, dtype=torch.float32)


def probabilities_of(logits: Tensor, *, multi_label: bool) -> Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(dim=1)
