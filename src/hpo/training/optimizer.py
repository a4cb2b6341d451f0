"""The optimizers (AdamW, Adam, SGD, RMSprop and Muon) and the learning-rate schedules.

This module calls torch.optim's functions, not its classes. The first use of a class imports `torch._dynamo`, which
took 3.3 to 4.3 s on a 2 GHz Xeon and would delay every worker's first result.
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
from hpo.training.foreach import foreach
from hpo.training.hyperparameters import AUTO_WARMUP_STEPS

Tensors = list[Tensor]
ParamGroup = Mapping[str, Any]
Update = Callable[[Tensors, Tensors, list[Tensors], ParamGroup], None]
"""Updates in place. Takes weights, gradients, a list of tensors for each part of the state, and the settings.

It allocates all that it needs before it changes anything, so a call that runs out of memory can be repeated.
"""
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


def _adam(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: ParamGroup, *, decoupled: bool) -> None:
    means, squares, steps = state
    adam(
        weights,
        gradients,
        exp_avgs=means,
        exp_avg_sqs=squares,
        max_exp_avg_sqs=[],
        state_steps=steps,
        fused=True,
        decoupled_weight_decay=decoupled,
        amsgrad=False,
        beta1=settings.get("beta1", 0.9),  # A Muon config has no betas, but gives some weights to AdamW.
        beta2=settings.get("beta2", 0.999),
        eps=1e-8,
        found_inf=settings["found_inf"],
        **_common_options(settings),
    )


def _sgd(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: ParamGroup) -> None:
    momentum, found_inf = settings["momentum"], settings["found_inf"]
    options = {"momentum": momentum, "nesterov": momentum > 0, "dampening": 0}
    kernel = {"foreach": True} if found_inf is None else {"fused": True, "found_inf": found_inf}
    sgd(weights, gradients, list(state[0]), **options, **kernel, **_common_options(settings))


def _rmsprop(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: ParamGroup) -> None:
    """The arithmetic of torch's RMSprop, which itself changes the state before it allocates the denominators."""
    velocities, squares = state
    lr, momentum = settings["lr"], settings["momentum"]
    if settings["weight_decay"]:
        gradients = list(foreach("add", gradients, weights, alpha=settings["weight_decay"]))
    denominators = foreach("mul", squares, _RMSPROP_DECAY)
    foreach("addcmul_", denominators, gradients, gradients, value=1 - _RMSPROP_DECAY)
    foreach("copy_", squares, denominators)
    foreach("sqrt_", denominators)
    foreach("add_", denominators, 1e-8)
    if momentum:
        foreach("mul_", velocities, momentum)
        foreach("addcdiv_", velocities, gradients, denominators)
        foreach("add_", weights, velocities, alpha=-lr)
    else:
        foreach("addcdiv_", weights, gradients, denominators, value=-lr)


def _common_options(settings: ParamGroup) -> dict[str, Any]:
    return {"lr": settings["lr"], "weight_decay": settings["weight_decay"], "maximize": False}


def _muon(weights: Tensors, gradients: Tensors, state: list[Tensors], settings: ParamGroup) -> None:
    """Muon (Jordan et al., 2024), extended to convolution kernels by flattening each to a matrix.

    Updates are scaled to the typical RMS of AdamW's, so the same `lr` suits both optimizers.
    """
    lr, momentum = settings["lr"], settings["momentum"]
    directions = foreach("lerp", gradients, foreach("lerp", state[0], gradients, 1 - momentum), momentum)
    by_shape, steps = defaultdict(list), []
    for weight, direction in zip(weights, directions, strict=True):
        by_shape[weight.shape].append((weight, direction))
    for shape, pairs in by_shape.items():  # Matrices of one shape are orthogonalised together.
        same_shape_weights, same_shape_directions = zip(*pairs, strict=True)
        updates = _orthogonalise(torch.stack(same_shape_directions).flatten(2))
        scale = 0.2 * math.sqrt(max(updates.shape[1:]))
        steps.append((same_shape_weights, updates.float().reshape(-1, *shape).unbind(), scale))
    foreach("lerp_", state[0], gradients, 1 - momentum)
    foreach("mul_", weights, 1 - lr * settings["weight_decay"])
    for same_shape_weights, same_shape_updates, scale in steps:
        foreach("add_", same_shape_weights, same_shape_updates, alpha=-lr * scale)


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
    update: Update, weights: Tensors, gradients: Tensors, state: list[Tensors], settings: ParamGroup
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
    """The optimizer that `config["optimizer"]` names, with an interface close to `torch.optim.Optimizer`'s.

    Weights are grouped by update rule, learning rate, weight decay and dtype. torch's functions would finish the
    weights of one dtype before they allocate for the next.
    """

    _step_supports_amp_scaling = True
    """Asks torch's GradScaler to set `found_inf` and always call `step`. If it ignores this, it waits for the device
    to learn whether fp16 has overflowed, and skips `step` itself."""
    found_inf: Tensor | None = None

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

        self.updates_singly = False
        """Whether to update one weight at a time, which is slower and needs less temporary memory."""
        groups = defaultdict(list)
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        for weight in self._names:
            rule = "adamw" if config["optimizer"] == "muon" and weight not in hidden else config["optimizer"]
            # Biases and norms get no weight decay, nor do position embeddings and class tokens (first axis of 1).
            decay = config["weight_decay"] if weight.ndim > 1 and len(weight) > 1 else 0.0
            lr = backbone_lrs.get(weight, config["lr"])
            groups[rule, lr, decay, weight.dtype].append(weight)
            self._state[weight] = {
                name: torch.zeros((), device=weight.device) if name == "step" else torch.zeros_like(weight)
                for name in RULES[rule].state
            }
        self.param_groups: list[dict[str, Any]] = [  # Named as torch's GradScaler expects.
            {**config, "params": weights, "rule": RULES[rule], "lr": lr, "weight_decay": decay}
            for (rule, lr, decay, _), weights in groups.items()
        ]

    @torch.no_grad()
    def step(self, lr_factor: float) -> None:
        """Updates the weights that have a gradient, at each group's peak learning rate times `lr_factor`.

        A gradient is dropped once it is used, so a step that ran out of memory goes on when it is called again.
        """
        for group in self.param_groups:
            settings = {**group, "lr": group["lr"] * lr_factor, "found_inf": self.found_inf}
            waiting = [weight for weight in group["params"] if weight.grad is not None]
            for weights in filter(None, [[weight] for weight in waiting] if self.updates_singly else [waiting]):
                state = [[self._state[weight][name] for weight in weights] for name in group["rule"].state]
                gradients = [weight.grad for weight in weights]
                group["rule"].apply(weights, gradients, state, settings)
                for weight in weights:
                    weight.grad = None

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

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        # Fused kernels ignore strides, so each tensor must keep its weight's memory layout. `copy_` ensures that.
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])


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
