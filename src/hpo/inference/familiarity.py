"""Tells whether an image is like those that a model was trained on.

An image is compared with a sample of them in two ways: by the features that the network's head reads, and by statistics
of its pixels. A small network learns features only for its own classes, and maps much else onto them. The statistics
notice noise, blank images and other kinds of picture whatever the network.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from hpo.inference.resizing import resized

_SIDE = 32
_NEIGHBOURS = 3
_QUANTILE = 0.99
FEWEST_IMAGES = 10


class HeadInput:
    """Records what the last linear layer of a network reads, for as long as its `with` block lasts."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1:]
        self._read: Tensor | None = None

    def __enter__(self) -> Self:
        self._hooks = [layer.register_forward_pre_hook(self._record) for layer in self._layers]
        return self

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _record(self, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._read = arguments[0] if arguments else None

    def features(self, logits: Tensor) -> Tensor:
        """Those of the batch that gave these logits. For a network without such a head, they are the logits."""
        read = self._read
        return (logits if read is None or read.ndim != 2 or len(read) != len(logits) else read).float()


def pixel_statistics(pixels: Tensor) -> Tensor:
    """Describes uint8 (batch, height, width, channel) squares by their tones, and their contrast at several scales."""
    images = rearrange(resized(pixels, _SIDE), "b h w c -> b c h w").float()
    grey = images.mean(dim=1, keepdim=True)
    planes = torch.cat([grey, (images - grey)[:, ::2]], dim=1) if images.shape[1] == 3 else grey
    tones = grey.flatten(1).quantile(grey.new_tensor([0.05, 0.25, 0.5, 0.75, 0.95]), dim=1).T
    statistics = [tones, planes.mean(dim=(2, 3)), (planes.std(dim=(2, 3)) + 0.1).log()]
    while planes.shape[-1] > 2:
        for steps in (planes.diff(dim=2), planes.diff(dim=3)):
            mean, root_mean_square = steps.abs().mean(dim=(2, 3)) + 0.1, steps.square().mean(dim=(2, 3)).sqrt() + 0.1
            statistics += [mean.log(), (root_mean_square / mean).log()[:, :1]]
        planes = F.avg_pool2d(planes, 2)
    return torch.cat(statistics, dim=1)


@dataclass(frozen=True)
class Neighbourhood:
    """The region around some known points. It reaches as far as the points of different groups lie from each other."""

    points: Tensor
    scales: Tensor
    radius: Tensor

    @classmethod
    def around(cls, points: Tensor, groups: Tensor) -> "Neighbourhood":
        scales = points.std(dim=0) + 0.05 * points.std(dim=0).mean() + 1e-6
        scaled = points / scales
        distances = torch.cdist(scaled, scaled).masked_fill(groups[:, None] == groups, torch.inf)
        return cls(scaled, scales, _nearest(distances).quantile(_QUANTILE))

    def excludes(self, points: Tensor) -> Tensor:
        return _nearest(torch.cdist(points / self.scales, self.points)) > self.radius


def _nearest(distances: Tensor) -> Tensor:
    return distances.topk(_NEIGHBOURS, largest=False).values.mean(dim=1)


@dataclass(frozen=True)
class Familiarity:
    by_features: Neighbourhood
    by_pixels: Neighbourhood

    def is_unfamiliar(self, pixels: Tensor, features: Tensor) -> Tensor:
        return self.by_features.excludes(features.cpu()) | self.by_pixels.excludes(pixel_statistics(pixels.cpu()))

    def tensors(self) -> dict[str, Tensor]:
        return {f"{way}.{name}": tensor for way, each in vars(self).items() for name, tensor in vars(each).items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Familiarity":
        def neighbourhood(way: str) -> Neighbourhood:
            return Neighbourhood(*(tensors[f"{way}.{field.name}"] for field in fields(Neighbourhood)))

        return cls(*(neighbourhood(field.name) for field in fields(cls)))
