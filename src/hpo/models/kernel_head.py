"""A classifier head that is linear in a Gaussian kernel of a backbone's features."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn


class KernelHead(nn.Linear):
    """Maps (batch, features) to logits, which are weighted sums of the similarities to `centres` stored images.

    Its parameters are solved for by `hpo.training.ridge_regression.fit_kernel_ridge`, and not trained.
    """

    def __init__(self, features: int, centres: int, classes: int) -> None:
        super().__init__(centres, classes)
        self.mean = nn.Parameter(torch.zeros(features))
        self.scale = nn.Parameter(torch.ones(features))
        self.centres = nn.Parameter(torch.zeros(centres, features))
        """The stored images' features, less `mean` and times `scale`."""

    def forward(self, input: Tensor) -> Tensor:
        # Large weights of both signs nearly cancel, so 16 bits would not do.
        device = input.device.type
        is_mixed = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_mixed else nullcontext():
            return super().forward(gaussian_kernel((input - self.mean) * self.scale, self.centres))


def gaussian_kernel(points: Tensor, centres: Tensor) -> Tensor:
    """exp(-distance²) for each point and each centre."""
    point_norms, centre_norms = (torch.linalg.vector_norm(each, dim=1) for each in (points, centres))
    similarities: Tensor = (2 * points @ centres.T - point_norms[:, None] ** 2 - centre_norms**2).exp()
    return similarities
