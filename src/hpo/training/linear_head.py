"""What the ways of fitting a head share."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearHead:
    weight: Tensor
    """(class, feature), for the features as they were given."""
    bias: Tensor
    loss: float
    """The mean cross-entropy on images that it was fitted to."""
    held_out: tuple[Tensor, Tensor] | None = None
    """The positions of some of those images, and the logits that each gets from a fit that has not seen its group."""
    kernel: dict[str, Tensor] = field(default_factory=dict)
    """The other parameters of a `KernelHead`, for which `weight` is (class, centre)."""

    def to(self, device: torch.device) -> "LinearHead":
        held_out = (self.held_out[0].to(device), self.held_out[1].to(device)) if self.held_out else None
        kernel = {name: tensor.to(device) for name, tensor in self.kernel.items()}
        return LinearHead(self.weight.to(device), self.bias.to(device), self.loss, held_out, kernel)


def feature_scales(features: Tensor) -> Tensor:
    """What each feature is divided by: its deviation, raised so that one which hardly varies is not blown up."""
    std = features.std(dim=0, correction=0)
    return std + 0.05 * std.mean() + 1e-8
