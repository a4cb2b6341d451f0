"""Which update rule, learning rate and decay each weight gets, and the rules' state as plain tensors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hpo.domain.architectures import TIMM_PREFIX
from hpo.domain.hyperparameter import Config
from hpo.models.pretrained import backbone_layers
from hpo.training.updates import RULES


class Optimizer:
    """Calls torch's optimizer functions without its classes, whose first use costs seconds of imports."""

    def __init__(self, network: nn.Module, config: Config) -> None:
        self._names: dict[Tensor, str] = {w: name for name, w in network.named_parameters() if w.requires_grad}
        if not self._names:
            raise ValueError("The model has no parameter that requires a gradient, so there is nothing to train.")
        # Muon is made for hidden layers. The first layer, the head and everything else go to AdamW.
        hidden = set([m.weight for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d)][1:-1])
        backbone: set[Tensor] = set()
        if config["model"].startswith(TIMM_PREFIX) and config["backbone_lr"] is not None:
            backbone = {weight for layer in backbone_layers(network) for weight in layer.parameters(recurse=False)}

        members = defaultdict(list)
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        for weight in self._names:
            rule = "adamw" if config["optimizer"] == "muon" and weight not in hidden else config["optimizer"]
            # Embeddings and tokens have a leading axis of 1. Like biases and norms, they do not decay.
            decay = config["weight_decay"] if weight.ndim > 1 and len(weight) > 1 else 0.0
            members[rule, config["backbone_lr" if weight in backbone else "lr"], decay].append(weight)
            self._state[weight] = {
                name: torch.zeros((), device=weight.device) if name == "step" else torch.zeros_like(weight)
                for name in RULES[rule].state
            }
        self.param_groups: list[dict[str, Any]] = [  # Named as torch's GradScaler expects.
            {**config, "params": weights, "rule": RULES[rule], "lr": lr, "weight_decay": decay}
            for (rule, lr, decay), weights in members.items()
        ]

    @torch.no_grad()
    def step(self, lr_factor: float) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                state = [[self._state[weight][name] for weight in weights] for name in group["rule"].state]
                gradients = [weight.grad for weight in weights]
                group["rule"].apply(weights, gradients, state, {**group, "lr": group["lr"] * lr_factor})

    def zero_grad(self) -> None:
        for weight in self._names:
            weight.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        return {f"{self._names[w]}.{name}": tensor for w, own in self._state.items() for name, tensor in own.items()}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        # Copied into place: fused kernels walk raw memory, so state must stay laid out as its weight is.
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])
