"""The optimizers (AdamW, Adam, SGD, RMSprop and Muon) and the learning-rate schedules.

This module calls torch.optim's functions, not its classes. The first use of a class imports `torch._dynamo`, which
took 3.3 to 4.3 s on a 2 GHz Xeon and would delay every worker's first result.

The learning rate and fp16's overflow flag are tensors on the device, and no update reads their values on the host.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from hpo.core.hyperparameter import Config
from hpo.core.trial import AUTO
from hpo.devices.setup import has_bf16
from hpo.models.architectures import is_backbone
from hpo.models.backbones.layers import distances_from_head
from hpo.training.hyperparameters import AUTO_WARMUP_STEPS

Tensors = list[Tensor]
Settings = Mapping[str, Any]
Update = Callable[[Tensors, Tensors, list[Tensors], Settings], None]
"""Updates in place. Takes weights, gradients, a list of tensors for each part of the state, and the settings."""
_RMSPROP_DECAY = 0.99
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "step": lambda progress: 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
    "constant": lambda progress: 1.0,
}
"""Each schedule's factor on the learning rate, given the progress since warm-up, from 0 to 1."""


def _adam(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings, *, decoupled: bool) -> None:
    means, squares, steps = state
    adam(
        weights,
        gradients,
        exp_avgs=means,
        exp_avg_sqs=squares,
        max_exp_avg_sqs=[],
        state_steps=steps,
        decoupled_weight_decay=decoupled,
        amsgrad=False,
        beta1=settings.get("beta1", 0.9),  # A Muon config has no betas, but gives some weights to AdamW.
        beta2=settings.get("beta2", 0.999),
        eps=1e-8,
        **_fused_options(settings),
    )


def _sgd(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings) -> None:
    options = {"momentum": settings["momentum"], "nesterov": settings["momentum"] > 0, "dampening": 0}
    sgd(weights, gradients, list(state[0]), **options, **_fused_options(settings))


def _fused_options(settings: Settings) -> dict[str, Any]:
    return {"fused": True, "maximize": False} | {name: settings[name] for name in ("lr", "weight_decay", "found_inf")}


def _rmsprop(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings) -> None:
    """The arithmetic of torch's RMSprop, which takes a tensor for the learning rate only on some devices."""
    velocities, squares = state
    if settings["weight_decay"]:
        torch._foreach_add_(gradients, weights, alpha=settings["weight_decay"])
    torch._foreach_mul_(squares, _RMSPROP_DECAY)
    torch._foreach_addcmul_(squares, gradients, gradients, value=1 - _RMSPROP_DECAY)
    denominators = torch._foreach_sqrt(squares)
    torch._foreach_add_(denominators, 1e-8)
    torch._foreach_mul_(velocities, settings["momentum"])
    torch._foreach_addcdiv_(velocities, gradients, denominators)
    torch._foreach_sub_(weights, torch._foreach_mul(velocities, settings["lr"]))


def _muon(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings) -> None:
    """Muon (Jordan et al., 2024), extended to convolution kernels by flattening each to a matrix.

    Updates are scaled to the typical RMS of AdamW's, so the same `lr` suits both optimizers.
    """
    (means,), lr, momentum = state, settings["lr"], settings["momentum"]
    torch._foreach_lerp_(means, gradients, 1 - momentum)
    torch._foreach_lerp_(gradients, means, momentum)
    torch._foreach_mul_(weights, 1 - lr * settings["weight_decay"])
    for shape in dict.fromkeys(weight.shape for weight in weights):  # Those of one shape are orthogonalised together.
        indices = [index for index, weight in enumerate(weights) if weight.shape == shape]
        updates = _orthogonalise(torch.stack([gradients[index] for index in indices]).flatten(2))
        updates = updates.float().mul_(lr * (0.2 * math.sqrt(max(updates.shape[1:]))))
        torch._foreach_sub_([weights[index] for index in indices], updates.reshape(-1, *shape).unbind())


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Moves the singular values of each matrix in (batch, rows, columns) towards 1, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(torch.bfloat16 if has_bf16(x.device) else torch.float32)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _undone_on_overflow(
    update: Update, weights: Tensors, gradients: Tensors, state: list[Tensors], settings: Settings
) -> None:
    """Runs an update whose kernels know nothing of `found_inf`, and lets the device take it back if that is set."""
    if settings["found_inf"] is None:
        update(weights, gradients, state, settings)
        return
    has_overflowed, changed = settings["found_inf"].bool(), list(chain(weights, *state))
    originals = [tensor.clone() for tensor in changed]
    update(weights, gradients, state, settings)
    for tensor, original in zip(changed, originals, strict=True):
        torch.where(has_overflowed, original, tensor, out=tensor)


class Rule(NamedTuple):
    """One optimizer's update rule."""

    apply: Update
    """Changes nothing if the settings' `found_inf` is a tensor other than 0, and does not read that tensor's value."""
    state: tuple[str, ...]
    """Names of the tensors kept per weight, as stored in checkpoints. `step` is a scalar; others match the weight."""


RULES = {
    "adamw": Rule(partial(_adam, decoupled=True), ("mean", "square", "step")),
    "adam": Rule(partial(_adam, decoupled=False), ("mean", "square", "step")),
    "sgd": Rule(_sgd, ("velocity",)),
    "rmsprop": Rule(partial(_undone_on_overflow, _rmsprop), ("velocity", "square")),
    "muon": Rule(partial(_undone_on_overflow, _muon), ("mean",)),
}


class Optimizer:
    """The optimizer that `config["optimizer"]` names. Weights are grouped by rule, learning rate and weight decay."""

    def __init__(self, network: nn.Module, config: Config) -> None:
        self._names: dict[Tensor, str] = {w: name for name, w in network.named_parameters() if w.requires_grad}
        if not self._names:
            raise ValueError("The model has no parameter that requires a gradient, so there is nothing to train.")
        # Muon is made for hidden layers. The first layer, the head and everything else go to AdamW.
        matrices = [layer.weight for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        hidden = set(matrices[1:-1])
        backbone_lrs: dict[Tensor, float] = {}
        if is_backbone(config["model"]):
            peak = config["lr"] if config["backbone_lr"] is None else config["backbone_lr"]
            backbone_lrs = {w: peak * config["layer_decay"] ** far for w, far in distances_from_head(network).items()}

        self._config = config
        self.groups: dict[tuple[str, float, float], Tensors] = defaultdict(list)
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        for weight in self._names:
            rule = "adamw" if config["optimizer"] == "muon" and weight not in hidden else config["optimizer"]
            # Biases and norms get no weight decay, nor do position embeddings and class tokens (first axis of 1).
            decay = config["weight_decay"] if weight.ndim > 1 and len(weight) > 1 else 0.0
            lr: Any = backbone_lrs.get(weight, config["lr"])
            self.groups[rule, lr, decay].append(weight)
            self._state[weight] = {
                name: torch.zeros((), device=weight.device) if name == "step" else torch.zeros_like(weight)
                for name in RULES[rule].state
            }

    @torch.no_grad()
    def step(self, lr_factor: Tensor, found_inf: Tensor | None = None) -> None:
        """Updates the weights that have a gradient, at each group's peak learning rate times `lr_factor`.

        The gradients are overwritten. If `found_inf` is other than 0, nothing else changes.
        """
        for (rule, lr, decay), group in self.groups.items():
            weights = [weight for weight in group if weight.grad is not None]
            if weights:
                gradients = [weight.grad for weight in weights if weight.grad is not None]
                state = [[self._state[weight][name] for weight in weights] for name in RULES[rule].state]
                settings = {**self._config, "lr": lr * lr_factor, "weight_decay": decay, "found_inf": found_inf}
                RULES[rule].apply(weights, gradients, state, settings)

    def zero_grad(self) -> None:
        for weight in self._names:
            weight.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """The optimizer's state tensors, not copied, under keys such as `head.weight.mean`."""
        return {
            f"{self._names[weight]}.{name}": tensor
            for weight, state in self._state.items()
            for name, tensor in state.items()
        }


def lr_factor(config: Config, step: int, steps_per_epoch: int) -> float:
    """The learning rate at `step` (counted from 0) as a fraction of the peak: linear warm-up, then the schedule.

    The factor depends only on the arguments, so a checkpoint needs no scheduler state.
    """
    if config["epochs"] == AUTO:  # There is no end to decay towards. Weight averaging takes the place of the decay.
        given = config["warmup_epochs"]
        warmup: int = min(steps_per_epoch, AUTO_WARMUP_STEPS) if given is None else round(given * steps_per_epoch)
        return (step + 1) / warmup if step < warmup else 1.0
    epochs: int = config["epochs"]
    # Warm-up is set in epochs so that searching batch_size does not change the fraction of training that it takes.
    warmup_epochs: float = epochs / 10 if config["warmup_epochs"] is None else config["warmup_epochs"]
    warmup = round(min(warmup_epochs, epochs) * steps_per_epoch)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / (epochs * steps_per_epoch - warmup)
    return _LR_SCHEDULES[config["schedule"]](progress)
