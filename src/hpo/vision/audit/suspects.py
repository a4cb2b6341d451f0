"""Picks out the images that deserve a second look, from a backbone's features, the labels and the copies."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpo.datasets.arrays import Rows
from hpo.datasets.image_set import ImageSet
from hpo.models.losses import probabilities_of
from hpo.training.linear_head import feature_scales
from hpo.training.ridge_regression import fit_ridge

_CONFLICT_SCORE, _DUPLICATE_SCORE = 0.5, 0.1
_LARGEST_BLANK_RANGE = 8
"""In levels of 255, between an image's darkest and brightest pixel."""
_NEIGHBOURS, _MOST_COMPARED = 10, 8_000
_OUTLIER_FENCE, _LEAST_OUTLIER_RATIO = 2, 1.3
"""An outlier's distance is so many interquartile ranges above the upper quartile, and so many times the median."""
_IMAGES_AT_ONCE = 512


@dataclass(frozen=True)
class Suspect:
    row: int
    problem: str
    """`label`, `outlier`, `conflict` or `duplicate`."""
    score: float
    """From 0 to 1, and higher for a worse problem. Likely wrong labels and outliers have at least 0.5."""
    suggestion: str = ""
    """The label that the image is likely to deserve."""
    copy_of: int | None = None
    """The row of another copy. In a conflict, that one has another label."""


def find_suspects(images: ImageSet, rows: Rows, features: Tensor | None) -> list[Suspect]:
    """The suspects among `rows`, worst first. Without their `features`, only copies and blank images are found."""
    outliers = blank = dict.fromkeys(_blank_rows(images, rows), 1.0)
    suspects, predicted = list[Suspect](), dict[int, str]()
    if features is not None:
        groups = torch.from_numpy(rows if images.related is None else images.related[rows])
        outliers = dict(_outliers(rows, _standardised(features), groups)) | blank
        for row, label, score in _held_out_predictions(images, rows, features, groups):
            predicted[row] = label
            if label != images.label_of(row) and row not in blank:
                suspects.append(Suspect(row, "label", score, label))
    suspects += [Suspect(row, "outlier", score) for row, score in outliers.items()]
    suspects += _copies(images, rows, predicted)
    return sorted(suspects, key=lambda suspect: -suspect.score)


def _held_out_predictions(
    images: ImageSet, rows: Rows, features: Tensor, groups: Tensor
) -> Iterator[tuple[int, str, float]]:
    """Each row, with the label that a head gives it which has not seen its group, and a score.

    Where that is not the given label, the score is at least 0.5. It is the higher, the less the head believes the given
    label, and the fewer of the image's nearest neighbours have it.
    """
    labels = torch.from_numpy(images.labels[rows])
    held_out = fit_ridge(features, labels, torch.ones(len(images.classes)), groups, hold_out_all=True).held_out
    assert held_out is not None
    positions, logits = held_out
    probabilities = probabilities_of(logits[positions.argsort()], multi_label=images.multi_label)
    if images.multi_label:
        scores = (probabilities - labels).abs().amax(dim=1)
        names = ["|".join(compress(images.classes, given)) for given in (probabilities >= 0.5).tolist()]
    else:
        directions = F.normalize(_standardised(features), dim=1)
        distances, neighbours = _nearest_neighbours(directions, apart=torch.arange(len(rows)))
        agreement = ((-5 * distances.square()).softmax(dim=1) * (labels[neighbours] == labels[:, None])).sum(dim=1)
        belief = probabilities.gather(1, labels[:, None])[:, 0] * (0.05 + 0.95 * agreement)
        scores = 1 - (2 * belief) ** 0.25 / 2  # The root spreads out beliefs that are all near 0.
        names = [images.classes[label] for label in probabilities.argmax(dim=1).tolist()]
    return zip(rows.tolist(), names, scores.tolist(), strict=True)


def _outliers(rows: Rows, points: Tensor, groups: Tensor) -> Iterator[tuple[int, float]]:
    """The rows that lie far from all images of other groups, with their scores."""
    distances = _nearest_neighbours(points, apart=groups)[0].mean(dim=1)
    lower, median, upper = distances.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    limit = max(upper + _OUTLIER_FENCE * (upper - lower), _LEAST_OUTLIER_RATIO * median)
    for position in (distances.isfinite() & (distances > limit)).nonzero().flatten().tolist():
        yield int(rows[position]), 1 - limit / float(distances[position]) / 2


def _standardised(features: Tensor) -> Tensor:
    return (features - features.mean(dim=0)) / feature_scales(features)


def _nearest_neighbours(points: Tensor, apart: Tensor) -> tuple[Tensor, Tensor]:
    """The distances and the positions of each point's nearest ones, among those with another value of `apart`."""
    compared = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:_MOST_COMPARED]
    others, nearest = points[compared], []
    for some, own in zip(points.split(_IMAGES_AT_ONCE), apart.split(_IMAGES_AT_ONCE), strict=True):
        distances = torch.cdist(some, others).masked_fill(own[:, None] == apart[compared], torch.inf)
        nearest.append(distances.topk(min(_NEIGHBOURS, len(compared)), largest=False))
    return torch.cat([each.values for each in nearest]), compared[torch.cat([each.indices for each in nearest])]


def _blank_rows(images: ImageSet, rows: Rows) -> Iterator[int]:
    for some in np.array_split(rows, 1 + len(rows) // _IMAGES_AT_ONCE):
        ranges = np.ptp(images.pixels[some].transpose(0, 3, 1, 2).reshape(len(some), images.channels, -1), axis=2)
        yield from some[ranges.max(axis=1) <= _LARGEST_BLANK_RANGE].tolist()


def _copies(images: ImageSet, rows: Rows, predicted: dict[int, str]) -> Iterator[Suspect]:
    """Every image that has a copy, with the copies of one picture next to each other."""
    pictures: dict[int, list[int]] = defaultdict(list)
    for row in rows.tolist():
        pictures[row if images.copies is None else int(images.copies[row])].append(row)
    for copies in (copies for copies in pictures.values() if len(copies) > 1):
        labels = {row: images.label_of(row) for row in copies}
        first_of_label: dict[str, int] = {}
        for row, label in labels.items():
            first_of_label.setdefault(label, row)
        for row, label in labels.items():
            rival = next((other for its_label, other in first_of_label.items() if its_label != label), None)
            if rival is None:
                yield Suspect(row, "duplicate", _DUPLICATE_SCORE, copy_of=copies[row == copies[0]])
            else:
                suggestion = predicted.get(copies[0], "")
                yield Suspect(row, "conflict", _CONFLICT_SCORE, suggestion * (suggestion in first_of_label), rival)
