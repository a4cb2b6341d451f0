"""When a layer leaves torch's own kernel for one of ours."""

import torch
from torch import Tensor, nn


def uses_cpu_kernels(layer: nn.Module, x: Tensor) -> bool:
    """Never on a GPU, and never in fp32 inference, which is what test scores, predictions and exports use."""
    return x.is_cpu and (layer.training or torch.is_autocast_enabled("cpu"))
