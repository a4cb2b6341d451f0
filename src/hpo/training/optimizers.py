"""The optimizers of one trial, and their state as plain tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpo.domain.architectures import TIMM_PREFIX
from hpo.domain.hyperparameter import Config
from hpo.models.pretrained import backbone_layers
from hpo.training.muon import Muon


def build_optimizers(network: nn.Module, config: Config) -> list[Optimizer]:
    """One optimizer, or for Muon two. Each group has a `peak_lr` for the schedule to scale."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("The model has no parameter that requires a gradient, so there is nothing to train.")
    layers = [m.weight for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    # Embeddings and tokens have a leading axis of 1. Like biases and norms, they do not decay.
    decayed = {parameter for parameter in trained if parameter.ndim > 1 and len(parameter) > 1}
    backbone: set[Tensor] = set()
    if config["model"].startswith(TIMM_PREFIX) and config["backbone_lr"] is not None:
        backbone = {parameter for layer in backbone_layers(network) for parameter in layer.parameters(recurse=False)}

    def groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
        members = defaultdict(list)
        for parameter in parameters:
            members[parameter in backbone, parameter in decayed].append(parameter)
        return [
            {
                "params": params,
                **dict.fromkeys(("lr", "peak_lr"), config["backbone_lr" if in_backbone else "lr"]),
                "weight_decay": config["weight_decay"] if decays else 0.0,
            }
            for (in_backbone, decays), params in members.items()
        ]

    fused = trained[0].device.type in ("cpu", "cuda")
    match config["optimizer"]:
        case "adamw" | "adam" as name:
            adam = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
            return [adam(groups(trained), betas=(config["beta1"], config["beta2"]), fused=fused)]
        case "sgd":
            momentum = config["momentum"]
            return [torch.optim.SGD(groups(trained), momentum=momentum, nesterov=momentum > 0, foreach=True)]
        case "rmsprop":
            return [torch.optim.RMSprop(groups(trained), momentum=config["momentum"], foreach=True)]
    # Muon is made for hidden layers. The first layer, the head and everything else go to AdamW.
    hidden = set(layers[1:-1])
    rest = torch.optim.AdamW(groups(p for p in trained if p not in hidden), fused=fused)
    matrices = groups(p for p in trained if p in hidden)
    return [Muon(matrices, momentum=config["momentum"]), rest] if matrices else [rest]


def state_tensors(optimizers: list[Optimizer]) -> dict[str, Tensor]:
    return {
        f"{number}.{index}.{name}": value
        for number, optimizer in enumerate(optimizers)
        for index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
        if value is not None
    }


def restore_state(optimizers: list[Optimizer], tensors: Mapping[str, Tensor]) -> None:
    parameters = [[p for group in optimizer.param_groups for p in group["params"]] for optimizer in optimizers]
    for key, saved in tensors.items():
        number, index, name = key.split(".")
        optimizer, parameter = optimizers[int(number)], parameters[int(number)][int(index)]
        if name == "step":
            value = saved.to(parameter.device if optimizer.defaults.get("fused") else "cpu", copy=True)
        else:
            # Fused kernels walk raw memory, so state must be laid out as its channels-last parameter is.
            value = torch.empty_like(parameter).copy_(saved)
        optimizer.state[parameter][name] = value
