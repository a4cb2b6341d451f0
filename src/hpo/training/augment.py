"""Data augmentation, mixup and CutMix, applied to a whole batch at once on the batch's device."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from hpo.core.hyperparameter import Config
from hpo.inference.resizing import resized, to_uint8

_CROP_ASPECT_RATIO = 4 / 3
"""A random resized crop is up to this many times as wide as it is high, or as high as it is wide."""
_SMALLEST_SHRINK = 0.75


def random_resized_crop(pixels: Tensor, aspect_ratios: Tensor, size: int, smallest_area: float) -> Tensor:
    """Takes a random rectangle from each picture, with at least `smallest_area` of its area, and scales it to `size`.

    `pixels` has the pictures squashed to squares, as uint8 (batch, height, width, channel), and `aspect_ratios` their
    true widths over their heights. A rectangle that would reach beyond its picture is cut to fit.
    """
    # Sampling skips pixels instead of averaging them, so large pictures are first reduced.
    pixels = resized(pixels, min(pixels.shape[1], round(1.5 * size)))
    images = rearrange(pixels, "b h w c -> b c h w").float()
    area = _uniform(images, smallest_area, 1)
    ratio = (math.log(_CROP_ASPECT_RATIO) * _uniform(images, -1, 1)).exp() / aspect_ratios
    width, height = (area * ratio).sqrt().clamp(max=1), (area / ratio).sqrt().clamp(max=1)
    x, y, zero = (1 - width) * _uniform(images, -1, 1), (1 - height) * _uniform(images, -1, 1), torch.zeros_like(area)
    matrices = torch.stack([width, zero, x, zero, height, y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, [*images.shape[:2], size, size], align_corners=False)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return rearrange(to_uint8(crops), "b c h w -> b h w c").contiguous()


def flip_turn_and_jitter(images: Tensor, config: Config) -> Tensor:
    """Applies `hflip`, `vflip`, `rot90` and `color_jitter` to (batch, channel, height, width) in 0..255."""

    def for_half(changed: Tensor) -> Tensor:
        return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, changed, images)

    if config["hflip"]:
        images = for_half(images.flip(3))
    if config["vflip"]:
        images = for_half(images.flip(2))
    if config["rot90"]:
        images = for_half(images.rot90(1, (2, 3)))
        images = for_half(images.rot90(2, (2, 3)))
    return _colour_jitter(images.float(), config["color_jitter"]) if config["color_jitter"] else images


def augment(pixels: Tensor, kind: str) -> Tensor:
    """Applies the augmentation `kind` (`none`, `shrink`, `crop`, `crop_flip` or `strong`), drawn for each image.

    Takes uint8 (batch, height, width, channel), and returns (batch, channel, height, width) in 0..255.
    """
    if kind in ("crop", "crop_flip"):
        pixels = _random_crop(pixels, flip=kind == "crop_flip")
    images = rearrange(pixels, "b h w c -> b c h w")
    if kind == "shrink":
        images = _random_shrink(images.float())
    if kind == "strong":
        images = _random_erase(_colour_jitter(_random_affine(images.float()), 0.3))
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


def _random_shrink(images: Tensor) -> Tensor:
    """Shrinks each image, places it anywhere within the square, and extends its edges. None of it is cut off."""
    zoom = 1 / _uniform(images, _SMALLEST_SHRINK, 1)
    x, y, zero = (zoom - 1) * _uniform(images, -1, 1), (zoom - 1) * _uniform(images, -1, 1), torch.zeros_like(zoom)
    matrices = torch.stack([zoom, zero, x, zero, zoom, y], dim=1).view(-1, 2, 3)
    last_pixel = 1 - 1 / images.shape[-1]  # Clamping is `padding_mode="border"`, which MPS has long lacked.
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False).clamp(-last_pixel, last_pixel)
    return F.grid_sample(images, grid, align_corners=False)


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


def _colour_jitter(images: Tensor, strength: float) -> Tensor:
    saturation, contrast, brightness = (
        _uniform(images, 1 - strength, 1 + strength).view(-1, 1, 1, 1) for _ in range(3)
    )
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


def draw_mix(size: int, *, mixup: float, cutmix: float) -> list[float]:
    """Draws one batch's mixup or CutMix on the host, as the numbers that `mix` takes.

    `mixup` and `cutmix` are the Beta distributions' alphas. If both are set, each batch gets one method at random.
    """
    use_cutmix = cutmix > 0 and (mixup == 0 or torch.rand(()).item() < 0.5)
    alpha = torch.tensor(cutmix if use_cutmix else mixup)
    own_weight = float(torch.distributions.Beta(alpha, alpha).sample())
    if not use_cutmix:
        return [own_weight, 0, 0, 0]
    side = round(size * math.sqrt(1 - own_weight))
    return [1.0, *torch.randint(size - side + 1, (2,)).tolist(), side]


def mix(images: Tensor, blend: Tensor, top: Tensor, left: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
    """Mixes each image with the previous one, which fills a square, and has a share of 1 - `blend` outside it.

    Returns the mixed images and the weight of each image's own label (the papers' lambda).
    """
    places = torch.arange(images.shape[-1], device=images.device)
    in_rows, in_columns = ((places >= start) & (places < start + side) for start in (top, left))
    own_share = blend * ~(in_rows[:, None] & in_columns)
    return images.roll(1, dims=0).lerp(images, own_share), own_share.mean()
