"""Augmentation of whole batches, on their device, with a separate draw for each image."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def augment(pixels: Tensor, kind: str) -> Tensor:
    """Takes uint8 (batch, height, width, channel) to (batch, channel, height, width) in 0..255."""
    if kind in ("crop", "crop_flip"):
        pixels = _shift(pixels, flip=kind == "crop_flip")
    images = rearrange(pixels, "b h w c -> b c h w")
    return _erase(_recolour(_warp(images.float()))) if kind == "strong" else images


def _shift(pixels: Tensor, *, flip: bool) -> Tensor:
    """Crops at a random offset, repeating the edge, and mirrors half: all as one look-up."""
    count, size, _, channels = pixels.shape
    device, reach = pixels.device, max(1, size // 8)
    offsets = torch.randint(-reach, reach + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(size, device=device) + offsets).clamp_(0, size - 1)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    rows = rows + size * torch.arange(count, device=device)[:, None]
    shifted = pixels.reshape(count * size, size, channels).index_select(0, rows.flatten()).view_as(pixels)
    return shifted.gather(2, columns[:, None, :, None].expand_as(pixels))


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    return images.new_empty(len(images)).uniform_(low, high)


def _warp(images: Tensor) -> Tensor:
    angle, zoom = _uniform(images, -math.pi / 12, math.pi / 12), _uniform(images, 0.75, 1.1)
    mirror = torch.where(_uniform(images, 0, 1) < 0.5, -1.0, 1.0)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    x, y = _uniform(images, -0.2, 0.2), _uniform(images, -0.2, 0.2)
    matrices = torch.stack([mirror * cos, -sin, x, mirror * sin, cos, y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _recolour(images: Tensor) -> Tensor:
    saturation, contrast, brightness = (_uniform(images, 0.7, 1.3).view(-1, 1, 1, 1) for _ in range(3))
    images = images.mean(dim=1, keepdim=True).lerp(images, saturation)
    images = images.mean(dim=(1, 2, 3), keepdim=True).lerp(images, contrast)
    return images.mul_(brightness).clamp_(0, 255)


def _erase(images: Tensor) -> Tensor:
    """Greys out a box in a quarter of the images."""
    positions = torch.linspace(0, 1, images.shape[-1], device=images.device)
    rows, columns = (
        (positions - _uniform(images, 0, 1)[:, None]).abs() < _uniform(images, 0.1, 0.25)[:, None] for _ in range(2)
    )
    chosen = _uniform(images, 0, 1) < 0.25
    return images.masked_fill_(chosen.view(-1, 1, 1, 1) & rows[:, None, :, None] & columns[:, None, None, :], 127.5)


def mix(images: Tensor, *, mixup: float, cutmix: float) -> tuple[Tensor, float]:
    """Blends each image with the one before it, and returns the share that is its own.

    With both alphas set, each batch gets one of the two. The draws are made on the host, so a GPU
    is never waited for.
    """
    if not (mixup or cutmix):
        return images, 1.0
    cutting = cutmix > 0 and (mixup == 0 or torch.rand(()).item() < 0.5)
    alpha = torch.tensor(cutmix if cutting else mixup)
    own = float(torch.distributions.Beta(alpha, alpha).sample())
    partners = images.roll(1, dims=0)
    if not cutting:
        return partners.lerp(images, own), own
    size = images.shape[-1]
    side = round(size * math.sqrt(1 - own))
    top, left = torch.randint(size - side + 1, (2,)).tolist()
    box = (..., slice(top, top + side), slice(left, left + side))
    images[box] = partners[box]
    return images, 1 - (side / size) ** 2
