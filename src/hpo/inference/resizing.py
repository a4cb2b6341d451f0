"""Scales a batch of decoded squares to the size that a network takes, as both training and prediction do."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def resized(pixels: Tensor, size: int) -> Tensor:
    """Scales uint8 (batch, height, width, channel) to a side of `size`, with the bicubic filter that Pillow has."""
    if pixels.shape[1] == size:
        return pixels
    images = rearrange(pixels, "b h w c -> b c h w")
    if images.is_cpu:  # Only a CPU has a kernel for uint8, and it is the faster one.
        images = F.interpolate(images, (size, size), mode="bicubic", antialias=True)
    else:
        images = to_uint8(F.interpolate(images.float(), (size, size), mode="bicubic", antialias=True))
    return rearrange(images, "b c h w -> b h w c").contiguous()


def to_uint8(images: Tensor) -> Tensor:
    return images.round().clamp(0, 255).to(torch.uint8)
