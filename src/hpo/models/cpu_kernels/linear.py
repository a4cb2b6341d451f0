"""A linear layer whose fp32 inference on a CPU goes through oneDNN."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn


class Linear(nn.Linear):
    """A drop-in for `nn.Linear`, for tokens of shape (batch, token, feature).

    torch gives fp32 matrix products to MKL, which runs at half speed on AMD's cores with AVX-512. It gives convolutions
    to oneDNN, which does not, and a 1x1 convolution with channels last is the same product on the same memory.
    """

    def forward(self, input: Tensor) -> Tensor:
        is_fp32_on_cpu = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_plain_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if not (is_fp32_on_cpu and is_plain_inference):
            return super().forward(input)
        maps = rearrange(input.contiguous(), "b n d -> b n 1 d").permute(0, 3, 1, 2)
        return F.conv2d(maps, self.weight[:, :, None, None], self.bias).squeeze(3).mT
