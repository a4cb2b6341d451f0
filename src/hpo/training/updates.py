"""The update rules. Each takes weights, their gradients, the rule's state for them, and its settings."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from hpo.training.precision import has_bf16

Tensors = list[Tensor]
Settings = Mapping[str, Any]
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def _adam(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings, *, decoupled: bool) -> None:
    means, squares, steps = state
    adam(
        *(weights, gradients, means, squares, [], steps),
        fused=True,
        decoupled_weight_decay=decoupled,
        amsgrad=False,
        beta1=settings.get("beta1", 0.9),  # Muon's companion has none of its own.
        beta2=settings.get("beta2", 0.999),
        eps=1e-8,
        **_common(settings),
    )


def _sgd(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings) -> None:
    momentum = settings["momentum"]
    options = {"momentum": momentum, "nesterov": momentum > 0, "dampening": 0, "foreach": True}
    sgd(weights, gradients, list(state[0]), **options, **_common(settings))


def _rmsprop(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings) -> None:
    velocities, squares, steps = state
    options = {"momentum": settings["momentum"], "alpha": 0.99, "eps": 1e-8, "centered": False, "foreach": True}
    rmsprop(weights, gradients, squares, [], velocities, steps, **options, **_common(settings))


def _common(settings: Settings) -> dict[str, Any]:
    return {"lr": settings["lr"], "weight_decay": settings["weight_decay"], "maximize": False}


def _muon(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings) -> None:
    """Muon (Jordan et al., 2024), for kernels too. Steps are scaled to AdamW's size, so one `lr` serves both."""
    lr, momentum = settings["lr"], settings["momentum"]
    torch._foreach_lerp_(state[0], gradients, 1 - momentum)
    directions = torch._foreach_lerp(gradients, state[0], momentum)
    torch._foreach_mul_(weights, 1 - lr * settings["weight_decay"])
    by_shape = defaultdict(list)
    for weight, direction in zip(weights, directions, strict=True):
        by_shape[weight.shape].append((weight, direction))
    for shape, pairs in by_shape.items():  # Matrices of one shape are orthogonalised together.
        alike, stacked = zip(*pairs, strict=True)
        updates = _orthogonalise(torch.stack(stacked).flatten(2))
        size = 0.2 * math.sqrt(max(updates.shape[1:]))
        torch._foreach_add_(alike, updates.float().reshape(-1, *shape).unbind(), alpha=-lr * size)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Pushes the singular values of each matrix in (batch, rows, columns) towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(torch.bfloat16 if has_bf16(x.device) else torch.float32)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


class Rule(NamedTuple):
    apply: Callable[[Tensors, Tensors, list[Tensors], Settings], None]
    state: tuple[str, ...]
    """Checkpoints store the state under these names. `step` is a number; the rest have a weight's shape."""


RULES = {
    "adamw": Rule(partial(_adam, decoupled=True), ("mean", "square", "step")),
    "adam": Rule(partial(_adam, decoupled=False), ("mean", "square", "step")),
    "sgd": Rule(_sgd, ("velocity",)),
    "rmsprop": Rule(_rmsprop, ("velocity", "square", "step")),
    "muon": Rule(_muon, ("mean",)),
}
