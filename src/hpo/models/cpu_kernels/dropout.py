"""Dropout that draws its mask from a faster random number generator on a CPU.

Torch's CPU kernel draws a double for each element, which takes a quarter of a small ViT's training step. Here one
64-bit word from NumPy's SFC64 serves four elements. Torch's generator seeds SFC64, so `torch.manual_seed` and a
restored RNG state still decide the masks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_INT16_VALUES = 2**16
_INT16_MIN = -(2**15)


class Dropout(nn.Dropout):
    """A drop-in for `nn.Dropout`, for rates below 1."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout as applied in training. On a CPU, `rate` is rounded to a multiple of 1/65536."""
    if rate == 0:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():  # NumPy's generator cannot be traced.
        return F.dropout(x, rate)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    words = generator.random_raw((x.numel() + 3) // 4)
    draws = torch.from_numpy(words.view(np.int16))[: x.numel()].view(x.shape)
    is_kept = draws.ge_(_INT16_MIN + round(rate * _INT16_VALUES))  # In place, so the zeros and ones are int16.
    scale = 1 / (1 - rate)
    if x.dtype == torch.bfloat16:
        # 0 or 1 times the bit pattern of `scale` is the bit pattern of 0.0 or `scale`, which saves a conversion.
        scale_bits = torch.tensor(scale, dtype=x.dtype).view(torch.int16)
        return x * is_kept.mul_(scale_bits).view(x.dtype)
    return x * is_kept.to(x.dtype).mul_(scale)
