"""Dropping activations, and whole residual branches."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Training-time dropout. On a CPU, `rate` is rounded to a multiple of 1/65536."""
    if rate == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, rate)
    # torch's CPU kernel draws a double for each element, which costs a quarter of a small ViT's step.
    # Here one 64-bit word of a faster generator, seeded by torch's, serves four elements.
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((x.numel() + 3) // 4)
    draws = torch.from_numpy(words.view(np.int16))[: x.numel()].view(x.shape)
    dropped = round(rate * _LEVELS)
    kept = draws.ge_(dropped - _LEVELS // 2)
    if x.dtype == torch.bfloat16:  # Multiplying by the bits of a number writes that number, without a conversion.
        return x * kept.mul_(torch.tensor(1 / (1 - rate), dtype=x.dtype).view(torch.int16)).view(x.dtype)
    return x * kept.to(x.dtype).mul_(1 / (1 - rate))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


class DropPath(nn.Dropout):
    """Stochastic depth: silences a residual branch for some images of the batch."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        return input * F.dropout(input.new_ones(len(input), 1, 1), self.p)
