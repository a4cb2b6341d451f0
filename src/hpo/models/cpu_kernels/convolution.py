"""A `Conv2d` that uses Winograd's algorithm where a CPU gains from it, and avoids a faulty oneDNN kernel.

Winograd's F(2x2, 3x3) (Lavin and Gray, 2016) computes each 2x2 square of a 3x3 convolution's output from a 4x4 tile
of its input, with 16 multiplications in place of 36.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

# With fewer channels or more pixels, copying the tiles costs a CPU more than the multiplications saved.
_WINOGRAD_MIN_CHANNELS = 128
_WINOGRAD_MAX_PIXELS = 64

_SIMD_FLOATS = 16
"""The number of floats in the widest SIMD register, that of AVX-512."""

# The transforms of an input tile, a kernel and an output tile: the paper's B transposed, G, and A transposed.
Matrix = list[list[float]]
_INPUT_TRANSFORM: Matrix = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
_KERNEL_TRANSFORM: Matrix = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
_FLIPPED_KERNEL_TRANSFORM: Matrix = [row[::-1] for row in _KERNEL_TRANSFORM]
_OUTPUT_TRANSFORM: Matrix = [[1, 1, 1, 0], [0, 1, -1, -1]]


class Conv2d(nn.Conv2d):
    """A drop-in for `nn.Conv2d`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and self._hits_onednn_fault():
            subsampled = input[..., :: self.stride[0], :: self.stride[1]]
            return F.conv2d(subsampled, self.weight, self.bias, groups=self.groups)
        if input.is_cpu and self._should_use_winograd(input):
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
            output: Tensor = Winograd.apply(input.to(dtype), self.weight)
            return output if self.bias is None else output + rearrange(self.bias.to(output.dtype), "c -> c 1 1")
        return super().forward(input)

    def _hits_onednn_fault(self) -> bool:
        """Whether this is a strided 1x1 convolution with too few input channels to fill a SIMD register.

        With channels last, oneDNN's gradient of such a convolution writes out of bounds: on AVX2, torch 2.14
        crashes or miscalculates below 8 channels. Subsampling first gives the same output without a stride.
        """
        is_strided_1x1 = self.kernel_size == (1, 1) and self.stride != (1, 1) and self.padding == (0, 0)
        return is_strided_1x1 and self.in_channels < _SIMD_FLOATS

    def _should_use_winograd(self, input: Tensor) -> bool:
        # Test scores, predictions and exports all use fp32 inference, which stays on torch's own kernel.
        if not (self.training or torch.is_autocast_enabled("cpu")):
            return False
        is_plain_3x3 = (
            self.kernel_size == (3, 3)
            and self.stride == self.padding == self.dilation == (1, 1)
            and self.groups == 1
            and self.padding_mode == "zeros"
        )
        height, width = input.shape[-2:]
        is_even_batch = input.ndim == 4 and height % 2 == width % 2 == 0
        is_faster = self.in_channels >= _WINOGRAD_MIN_CHANNELS and height * width <= _WINOGRAD_MAX_PIXELS
        return is_plain_3x3 and is_even_batch and is_faster


class Winograd(torch.autograd.Function):
    """Equals `F.conv2d(maps, weight, padding=1)` for a 3x3 `weight`, computed in the dtype of `maps`.

    The feature maps must have an even height and width, and are fastest with channels last. The gradient is
    written out, so there is no second derivative.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        kernel = rearrange(weight, "o c h w -> (h w) o c").to(maps.dtype, memory_format=torch.contiguous_format)
        context.save_for_backward(maps, kernel)
        return _from_tiles(_to_tiles(maps) @ _transform(_KERNEL_TRANSFORM, kernel).mT, maps.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        maps, kernel = context.saved_tensors
        grad_tiles = _to_tiles(grad_output)
        # The input's gradient is also a convolution, with the kernel rotated by 180 degrees.
        grad_maps = _from_tiles(grad_tiles @ _transform(_FLIPPED_KERNEL_TRANSFORM, kernel), grad_output.shape)
        # The kernel's gradient reuses `grad_tiles`, so the input's tiles (four times its size) need not be saved.
        squares = rearrange(maps, "b c (h i) (w j) -> (i j) (b h w) c", i=2, j=2)
        products = grad_tiles.mT @ _transform(_OUTPUT_TRANSFORM, squares, transpose=True)
        grad_kernel = _transform(_FLIPPED_KERNEL_TRANSFORM, products, transpose=True)
        return grad_maps, rearrange(grad_kernel, "(h w) o c -> o c h w", h=3)


def _transform(matrix: Matrix, squares: Tensor, *, transpose: bool = False) -> Tensor:
    """Computes `M @ S @ M.T` for each square S, which lies flattened along the first axis of `squares`.

    M is `matrix`, or with `transpose` its transpose.
    """
    one_side = squares.new_tensor(matrix)
    both_sides = torch.kron(one_side, one_side)
    return torch.mm(both_sides.T if transpose else both_sides, squares.flatten(1)).view(-1, *squares.shape[1:])


def _to_tiles(maps: Tensor) -> Tensor:
    """Cuts feature maps into overlapping 4x4 tiles and transforms them, giving (16, tile, channel)."""
    padded = F.pad(rearrange(maps, "b c h w -> b h w c"), (0, 0, 1, 1, 1, 1))
    tiles = padded.unfold(1, 4, 2).unfold(2, 4, 2)
    return _transform(_INPUT_TRANSFORM, rearrange(tiles, "b h w c i j -> (i j) (b h w) c"))


def _from_tiles(products: Tensor, shape: torch.Size) -> Tensor:
    """Transforms (16, tile, channel) to 2x2 squares, and joins them into maps with the batch and sides of `shape`."""
    squares = _transform(_OUTPUT_TRANSFORM, products)
    maps = rearrange(squares, "(i j) (b h w) c -> b (h i) (w j) c", i=2, b=shape[0], h=shape[2] // 2)
    return rearrange(maps, "b h w c -> b c h w")
