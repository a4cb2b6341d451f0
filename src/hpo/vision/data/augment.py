"""Data augmentation, mixup and CutMix, applied to a whole batch at once on the batch's device."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def augment(pixels: Tensor, kind: str) -> Tensor:
    """Applies the augmentation `kind` (`none`, `crop`, `crop_flip` or `strong`), drawn separately for each image.

    Takes uint8 (batch, height, width, channel), and returns (batch, channel, height, width) in 0..255.
    """
    if kind in ("crop", "crop_flip"):
        pixels = _random_crop(pixels, flip=kind == "crop_flip")
    images = rearrange(pixels, "b h w c -> b c h w")
    if kind == "strong":
        images = _random_erase(_colour_jitter(_random_affine(images.float())))
    return images


def _random_crop(pixels: Tensor, *, flip: bool) -> Tensor:
    """A random crop with edge padding and, with `flip`, a random horizontal flip, both done by indexing."""
    count, size, _, channels = pixels.shape
    device = pixels.device
    padding = max(1, size // 8)
    offsets = torch.randint(-padding, padding + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(size, device=device) + offsets).clamp_(0, size - 1)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    rows = rows + size * torch.arange(count, device=device)[:, None]
    shifted = pixels.reshape(count * size, size, channels).index_select(0, rows.flatten()).view_as(pixels)
    return shifted.gather(2, columns[:, None, :, None].expand_as(pixels))


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    """One uniform random number for each image."""
    return images.new_empty(len(images)).uniform_(low, high)


def _random_affine(images: Tensor) -> Tensor:
    """Rotates by up to 15 degrees, zooms, translates, and flips half of the images horizontally."""
    angle, zoom = _uniform(images, -math.pi / 12, math.pi / 12), _uniform(images, 0.75, 1.1)
    mirror = torch.where(_uniform(images, 0, 1) < 0.5, -1.0, 1.0)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    x, y = _uniform(images, -0.2, 0.2), _uniform(images, -0.2, 0.2)
    matrices = torch.stack([mirror * cos, -sin, x, mirror * sin, cos, y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _colour_jitter(images: Tensor) -> Tensor:
    saturation, contrast, brightness = (_uniform(images, 0.7, 1.3).view(-1, 1, 1, 1) for _ in range(3))
    images = images.mean(dim=1, keepdim=True).lerp(images, saturation)
    images = images.mean(dim=(1, 2, 3), keepdim=True).lerp(images, contrast)
    return images.mul_(brightness).clamp_(0, 255)


def _random_erase(images: Tensor) -> Tensor:
    """Fills a random rectangle with grey in a quarter of the images."""
    positions = torch.linspace(0, 1, images.shape[-1], device=images.device)

    def random_interval() -> Tensor:
        centre = _uniform(images, 0, 1)[:, None]
        half_length = _uniform(images, 0.1, 0.25)[:, None]
        return (positions - centre).abs() < half_length

    rows, columns = random_interval(), random_interval()
    chosen = _uniform(images, 0, 1) < 0.25
    is_erased = chosen.view(-1, 1, 1, 1) & rows[:, None, :, None] & columns[:, None, None, :]
    return images.masked_fill_(is_erased, 127.5)


def mix(images: Tensor, *, mixup: float, cutmix: float) -> tuple[Tensor, float]:
    """Applies mixup or CutMix, pairing each image with the previous one in the batch.

    Returns the mixed images and the weight of each image's own label (the papers' lambda). `mixup` and `cutmix` are
    the Beta distributions' alphas; if both are set, each batch gets one method at random. Random numbers are drawn
    on the CPU, to avoid synchronising with a GPU.
    """
    if not (mixup or cutmix):
        return images, 1.0
    use_cutmix = cutmix > 0 and (mixup == 0 or torch.rand(()).item() < 0.5)
    alpha = torch.tensor(cutmix if use_cutmix else mixup)
    own_weight = float(torch.distributions.Beta(alpha, alpha).sample())
    partners = images.roll(1, dims=0)
    if not use_cutmix:
        return partners.lerp(images, own_weight), own_weight
    size = images.shape[-1]
    side = round(size * math.sqrt(1 - own_weight))
    top, left = torch.randint(size - side + 1, (2,)).tolist()
    box = (..., slice(top, top + side), slice(left, left + side))
    images[box] = partners[box]
    return images, 1 - (side / size) ** 2
