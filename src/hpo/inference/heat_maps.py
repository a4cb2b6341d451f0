"""Shows which parts of an image raise a class's logit, for convolutional networks, ViTs and users' models alike.

Each layer that has a grid of positions gives a map from its output and that output's gradient, much as in LayerCAM
(Jiang et al., 2021). No one layer suits every architecture, so the maps of all of them are averaged.
"""

import math
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor, nn

from hpo.datasets.arrays import Pixels
from hpo.datasets.decoding import from_array

_LAYERS = (nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_MOST_EXTRA_TOKENS = 8
"""A ViT's class and register tokens, which come before its patches."""
_LEVELS, _COLOURS = (0, 0.35, 0.7, 1), ((10, 10, 60), (190, 30, 90), (250, 120, 20), (255, 240, 80))


def heat_map(module: nn.Module, pixels: Tensor, label: int) -> Tensor:
    """A (height, width) map from 0 to 1. `module` maps a batch of (channel, height, width) `pixels` to logits."""
    image, outputs = pixels[None].float().requires_grad_(), list[Tensor]()

    def keep(layer: nn.Module, arguments: object, output: Tensor) -> Tensor:
        if output.requires_grad:
            outputs.append(output)
        return output.clone()  # The next layer may work in place.

    with ExitStack() as hooks, torch.enable_grad():
        for layer in module.modules():
            if isinstance(layer, _LAYERS):
                hooks.enter_context(layer.register_forward_hook(keep))
        logits = module(image)[0]
        # What raises all logits alike is no evidence for any class.
        evidence = logits[label] - logits.mean()
    tensors = [image, *outputs]
    gradients = torch.autograd.grad(evidence, tensors, materialize_grads=True)
    grids = [(_as_grid(tensor.detach()), _as_grid(each)) for tensor, each in zip(tensors, gradients, strict=True)]
    effects = [_effects(values, slopes) for values, slopes in grids if values is not None and slopes is not None]
    heat = torch.zeros_like(image[:, :1])
    for each in (each for each in effects if each.max() > 0):
        heat += F.interpolate(each[None, None] / each.max(), image.shape[2:], mode="bilinear")
    heat -= heat.min()
    return (heat[0, 0] / heat.max().clamp(min=1e-12)).cpu()


def _effects(values: Tensor, gradients: Tensor) -> Tensor:
    """What each position adds to the logit by differing from the grid's mean, over the channels in which it adds."""
    return ((values - values.mean(dim=(0, 1))) * gradients).relu().sum(dim=2)


def _as_grid(values: Tensor) -> Tensor | None:
    """One image's values as (row, column, channel). None unless they are a square grid or a square's tokens."""
    if len(values) != 1:
        return None
    if values.ndim == 4 and values.shape[2] == values.shape[3] > 1:
        return rearrange(values, "1 c row col -> row col c")
    if values.ndim == 4 and values.shape[1] == values.shape[2] > 1:
        return values[0]
    side = math.isqrt(values.shape[1]) if values.ndim == 3 else 0
    if side < 2 or values.shape[1] - side**2 > _MOST_EXTRA_TOKENS:
        return None
    return rearrange(values[0, -(side**2) :], "(row col) c -> row col c", row=side)


def overlay(pixels: Pixels, heat: Tensor, side: int) -> Image.Image:
    """The square image in grey, at `side` pixels, and coloured from dark blue to yellow by its heat."""
    grey = from_array(pixels).convert("L").convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
    levels = F.interpolate(heat[None, None], (side, side), mode="bilinear")[0, 0].numpy()
    colours = np.stack([np.interp(levels, _LEVELS, channel) for channel in zip(*_COLOURS, strict=True)], axis=2)
    return Image.blend(grey, Image.fromarray(colours.astype(np.uint8)), 0.55)
