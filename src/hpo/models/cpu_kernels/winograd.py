"""A 3x3 convolution with 16 products for each 2x2 outputs, in place of 36 (Lavin and Gray, 2016).

Maps have even sides, and are fastest with their channels last in memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

Matrix = list[list[float]]
_INPUTS: Matrix = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
_KERNEL: Matrix = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
_TURNED_KERNEL: Matrix = [row[::-1] for row in _KERNEL]
_OUTPUTS: Matrix = [[1, 1, 1, 0], [0, 1, -1, -1]]


class Winograd(torch.autograd.Function):
    """Equals `F.conv2d(maps, weight, padding=1)`, computed in the type of `maps`."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        taps = rearrange(weight, "o c h w -> (h w) o c").to(maps.dtype, memory_format=torch.contiguous_format)
        context.save_for_backward(maps, taps)
        return _untiled(_tiles(maps) @ _transform(_KERNEL, taps).mT, maps.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        maps, taps = context.saved_tensors
        tiles = _tiles(upstream)
        # The input's gradient is a convolution too, with the kernel turned by half a circle.
        for_maps = _untiled(tiles @ _transform(_TURNED_KERNEL, taps), upstream.shape)
        # The kernel's comes from the same tiles, so the input's, at four times its size, need not be kept.
        squares = rearrange(maps, "b c (h i) (w j) -> (i j) (b h w) c", i=2, j=2)
        for_taps = _transform(_TURNED_KERNEL, tiles.mT @ _transform(_OUTPUTS, squares, back=True), back=True)
        return for_maps, rearrange(for_taps, "(h w) o c -> o c h w", h=3)


def _transform(rows: Matrix, squares: Tensor, *, back: bool = False) -> Tensor:
    """Applies a matrix, or with `back` its transpose, along both sides of the square that the first axis holds."""
    side = squares.new_tensor(rows)
    both = torch.kron(side, side)
    return torch.mm(both.T if back else both, squares.flatten(1)).view(-1, *squares.shape[1:])


def _tiles(maps: Tensor) -> Tensor:
    overlapping = F.pad(rearrange(maps, "b c h w -> b h w c"), (0, 0, 1, 1, 1, 1)).unfold(1, 4, 2).unfold(2, 4, 2)
    return _transform(_INPUTS, rearrange(overlapping, "b h w c i j -> (i j) (b h w) c"))


def _untiled(products: Tensor, shape: torch.Size) -> Tensor:
    squares = _transform(_OUTPUTS, products)
    maps = rearrange(squares, "(i j) (b h w) c -> b (h i) (w j) c", i=2, b=shape[0], h=shape[2] // 2)
    return rearrange(maps, "b h w c -> b c h w")
