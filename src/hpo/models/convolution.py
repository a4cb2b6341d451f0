"""The convolution that ResNet and VGG are made of."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

_SMALL_MAP = 16
"""Up to this many pixels, a CPU in bf16 is faster at one matrix product than at a convolution."""


class Convolution(nn.Conv2d):
    """Pads to keep the resolution, and starts from Kaiming's initialisation."""

    def __init__(self, inputs: int, outputs: int, size: int, *, stride: int = 1, bias: bool = False) -> None:
        super().__init__(inputs, outputs, size, stride=stride, padding=size // 2, bias=bias)

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        is_usual = (self.kernel_size, self.stride) == ((3, 3), (1, 1))
        if is_usual and input.is_cpu and torch.is_autocast_enabled("cpu") and input[0, 0].numel() <= _SMALL_MAP:
            return self.as_product(input)
        return super().forward(input)

    def as_product(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[2:]
        padded = F.pad(rearrange(maps, "b c h w -> b h w c"), (0, 0, 1, 1, 1, 1))
        rows = torch.cat([padded[:, :, left : left + width] for left in range(3)], dim=-1)
        windows = torch.cat([rows[:, top : top + height] for top in range(3)], dim=-1)
        outputs = F.linear(windows, rearrange(self.weight, "o c h w -> o (h w c)"), self.bias)
        return rearrange(outputs, "b h w o -> b o h w")
