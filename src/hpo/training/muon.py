"""Muon (Jordan et al., 2024), with matrices of one shape orthogonalised together."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hpo.training.precision import has_bf16

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_STEPS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Pushes the singular values of each matrix in (batch, rows, columns) towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(torch.bfloat16 if has_bf16(x.device) else torch.float32, memory_format=torch.contiguous_format)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Takes convolution kernels too, flattened. Steps are scaled to AdamW's size, so one `lr` serves both."""

    def __init__(self, groups: list[dict[str, Any]], *, momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                updates = torch.stack([self._nesterov(parameter, group["momentum"]) for parameter in parameters])
                updates = orthogonalise(updates.flatten(2))
                size = 0.2 * math.sqrt(max(updates.shape[1:]))
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(parameters, updates.float().reshape(-1, *shape).unbind(), alpha=-group["lr"] * size)

    def _nesterov(self, parameter: Tensor, momentum: float) -> Tensor:
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum), momentum)
