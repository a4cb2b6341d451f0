"""Tells whether an image is like those that a model was trained on.

An image is compared with a sample of them by statistics of its pixels, which notice noise, blank images and other kinds
of picture. A linear probe's features are compared too, and often tell one kind of photo from another. Those of a
trained network are not: it maps most images onto the classes that it knows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from hpo.inference.resizing import resized
from hpo.models.card import with_prefix

_SIDE, _BORDER = 32, 2
_ROUGHNESS_OF_NOISE = 0.8
"""The mean step between neighbouring pixels over their deviation. Noise has more, and hardly a picture does."""
_FEWEST_GROUPS = 10


class Reach(NamedTuple):
    """How far a neighbourhood reaches. An image's distance is the mean of those to its nearest known images."""

    neighbours: float
    """The fraction of the known images that count as nearest. With more, a few odd ones cannot vouch for an image."""
    quantile: float
    times_median: float
    """The radius is this many times the known images' median distance, or their `quantile` if that is more."""


_OF_PIXELS, _OF_FEATURES = Reach(0.04, 0.98, 2), Reach(0.01, 0.995, 1.45)


def pixel_statistics(pixels: Tensor) -> Tensor:
    """Describes uint8 (batch, height, width, channel) squares by their tones, layout and texture.

    The first statistic is the roughness.
    """
    images = rearrange(resized(pixels, _SIDE), "b h w c -> b c h w").float()
    grey = images.mean(dim=1, keepdim=True)
    planes = torch.cat([grey, (images - grey)[:, ::2]], dim=1) if images.shape[1] == 3 else grey

    def log_mean(values: Tensor) -> Tensor:
        return (values.abs().mean(dim=(2, 3)) + 0.1).log()

    contrast = (planes.std(dim=(2, 3)) + 0.1).log()
    sides = grey[..., :_BORDER, :], grey[..., -_BORDER:, :], grey[..., :_BORDER].mT, grey[..., -_BORDER:].mT
    border = torch.cat(sides, dim=2).flatten(1)
    statistics = [
        ((log_mean(grey.diff(dim=2)) + log_mean(grey.diff(dim=3))) / 2 - contrast[:, :1]).exp(),
        grey.flatten(1).quantile(grey.new_tensor([0.05, 0.25, 0.5, 0.75, 0.95]), dim=1).T,
        planes.mean(dim=(2, 3)),
        contrast,
        contrast[:, 1:] - contrast[:, :1],
        torch.stack([border.mean(dim=1), border.std(dim=1).log1p(), grey.mean(dim=(1, 2, 3)) - border.mean(dim=1)], 1),
        log_mean(grey - grey.flip(3)) - contrast[:, :1],
    ]
    finer = contrast
    while planes.shape[-1] > 2:
        down, across = planes.diff(dim=2), planes.diff(dim=3)
        steps = log_mean(down).logaddexp(log_mean(across))
        sparseness = [log_mean(each[:, :1].square()) / 2 - log_mean(each[:, :1]) for each in (down, across)]
        statistics += [steps, (steps - finer)[:, :1], (log_mean(down) - log_mean(across))[:, :1], *sparseness]
        finer, planes = steps, F.avg_pool2d(planes, 2)
    return torch.cat(statistics, dim=1)


@dataclass(frozen=True)
class Neighbourhood:
    """The region around some known points. It reaches about as far as those of different groups lie from each other."""

    points: Tensor
    """Standardised, and in half precision."""
    mean: Tensor
    scales: Tensor
    neighbours: Tensor
    radius: Tensor

    @classmethod
    def around(cls, points: Tensor, groups: Tensor, reach: Reach) -> "Neighbourhood | None":
        """None if the points are of too few groups."""
        if len(groups.unique()) < _FEWEST_GROUPS:
            return None
        mean, deviations = points.mean(dim=0), points.std(dim=0)
        scales = deviations + 0.05 * deviations.mean() + 1e-6
        scaled, is_related = (points - mean) / scales, groups[:, None] == groups
        neighbours = min(max(3, round(reach.neighbours * len(points))), int((~is_related).sum(dim=1).min()))
        distances = _nearest(torch.cdist(scaled, scaled).masked_fill(is_related, torch.inf), neighbours)
        radius = distances.quantile(reach.quantile).maximum(reach.times_median * distances.median())
        return cls(scaled.half(), mean, scales, torch.tensor(neighbours), radius)

    def excludes(self, points: Tensor) -> Tensor:
        distances = torch.cdist((points - self.mean) / self.scales, self.points.float())
        return _nearest(distances, int(self.neighbours)) > self.radius


def _nearest(distances: Tensor, neighbours: int) -> Tensor:
    return distances.topk(neighbours, largest=False).values.mean(dim=1)


def pixel_neighbourhood(statistics: Tensor, groups: Tensor) -> Neighbourhood | None:
    return Neighbourhood.around(statistics, groups, _OF_PIXELS)


def feature_neighbourhood(features: Tensor, groups: Tensor) -> Neighbourhood | None:
    return Neighbourhood.around(features, groups, _OF_FEATURES)


@dataclass(frozen=True)
class Familiarity:
    by_pixels: Neighbourhood | None
    by_features: Neighbourhood | None

    def is_unfamiliar(self, pixels: Tensor, features: Tensor | None) -> list[bool | None]:
        """None for each image if the model knows no images."""
        if (known := self.by_pixels) is None:
            return [None] * len(pixels)
        statistics = pixel_statistics(pixels)
        # Noise stands out only in its roughness, which is lost among the fifty statistics of a distance.
        roughest = known.points[:, 0].float().quantile(0.995) * known.scales[0] + known.mean[0]
        marks = known.excludes(statistics) | (statistics[:, 0] > max(_ROUGHNESS_OF_NOISE, 1.05 * float(roughest)))
        if self.by_features and features is not None:
            marks |= self.by_features.excludes(features.cpu())
        return list(marks.tolist())

    def tensors(self) -> dict[str, Tensor]:
        ways = {way: each for way, each in vars(self).items() if each}
        return {f"{way}.{name}": tensor for way, each in ways.items() for name, tensor in vars(each).items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Familiarity":
        parts = (with_prefix(tensors, f"{field.name}.") for field in fields(cls))
        return cls(*(Neighbourhood(**each) if each else None for each in parts))
