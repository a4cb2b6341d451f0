"""The convolution that ResNet and VGG are made of."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from hpo.models.cpu_kernels.dispatch import uses_cpu_kernels
from hpo.models.cpu_kernels.winograd import Winograd

_VECTOR_CHANNELS = 16
"""The floats in a CPU's widest vector. With channels last and too few to fill one, oneDNN's gradient of a strided 1x1
convolution writes out of bounds. Torch 2.14 crashes or miscalculates there on AVX2, below 8 channels."""


class Convolution(nn.Conv2d):
    """Pads to keep the resolution, and starts from Kaiming's initialisation."""

    def __init__(self, inputs: int, outputs: int, size: int, *, stride: int = 1, bias: bool = False) -> None:
        super().__init__(inputs, outputs, size, stride=stride, padding=size // 2, bias=bias)

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if self.kernel_size == (1, 1) and self.stride != (1, 1) and self.in_channels < _VECTOR_CHANNELS:
            return F.conv2d(input[..., :: self.stride[0], :: self.stride[1]], self.weight, self.bias)
        if not (uses_cpu_kernels(self, input) and self._suits_winograd(*input.shape[1:])):
            return super().forward(input)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        maps: Tensor = Winograd.apply(input.to(dtype), self.weight)
        return maps if self.bias is None else maps + rearrange(self.bias.to(maps.dtype), "c -> c 1 1")

    def _suits_winograd(self, channels: int, height: int, width: int) -> bool:
        """With fewer channels or more pixels, moving tiles costs a CPU more than the products that it saves."""
        is_usual = (self.kernel_size, self.stride) == ((3, 3), (1, 1))
        return is_usual and channels >= 128 and height * width <= 64 and height % 2 == width % 2 == 0
