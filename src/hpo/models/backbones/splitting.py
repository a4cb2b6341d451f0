"""Splits a network into its frozen first part and the rest, so that the first part's output can be cached.

Networks do not say how their modules are connected. So a split is tried on an example, and is used only if its two
parts together give the network's own output.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpo.models.backbones.layers import backbone_layers, blocks, heads

HEAD = "head"


@dataclass(frozen=True)
class NetworkSplit:
    name: str
    """HEAD if the whole backbone is frozen, else the name of the last frozen block."""
    frozen: Callable[[Tensor], Tensor]
    """Maps normalised images to features. The caller puts the network into eval mode."""
    rest: Callable[[Tensor], Tensor]
    """Maps those features to logits."""
    shape: tuple[int, ...]
    """That of one image's features."""


def split_at_head(network: nn.Module, example: Tensor, dropout: float = 0.0) -> NetworkSplit | None:
    """The backbone and the head. None unless the head is one linear layer, whose output is the logits."""
    head, *others = heads(network)
    if others or not isinstance(head, nn.Linear):
        return None
    inputs: list[Tensor] = []

    def run(images: Tensor) -> tuple[Tensor, Tensor]:
        with head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            return network(images), inputs.pop()

    with torch.no_grad(), evaluating(network):
        logits, features = run(example)
        if features.ndim != 2 or not _agree(head(features), logits):
            return None
    return NetworkSplit(
        HEAD, lambda images: run(images)[1], lambda x: head(F.dropout(x, dropout, network.training)), features.shape[1:]
    )


def split_after_frozen(network: nn.Module, example: Tensor, dropout: float) -> NetworkSplit | None:
    """The frozen blocks, and the rest. None if there are none, or if the network cannot be split there.

    A backbone that is frozen only in part can be split if it runs its blocks one after another, as our DINOv2 and
    timm's ResNets and EfficientNets do.
    """
    if not any(p.requires_grad for layer in backbone_layers(network) for p in layer.parameters(recurse=False)):
        return split_at_head(network, example, dropout)
    chain = blocks(network)
    if isinstance(chain[-1], nn.Dropout):  # Other networks apply it as a function, so `rest` does that for all.
        chain.pop()
    frozen = nn.Sequential(*takewhile(lambda block: not any(p.requires_grad for p in block.parameters()), chain))
    if not list(frozen.parameters()):
        return None
    trained, head = nn.Sequential(*chain[len(frozen) :]), heads(network)[0]

    def rest(features: Tensor) -> Tensor:
        # The copy is for a first block that works in place.
        logits: Tensor = head(F.dropout(trained(features.clone()), dropout, network.training))
        return logits

    with torch.no_grad(), evaluating(network):
        try:
            features = frozen(example)
            is_a_chain = _agree(rest(features), network(example))
        except Exception:  # A block that needs more than the output of the one before may fail in any way.
            is_a_chain = False
    name = next(name for name, module in network.named_modules() if module is frozen[-1])
    return NetworkSplit(name, frozen, rest, features.shape[1:]) if is_a_chain else None


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode until the block ends. Each module then has the mode that it had, as frozen BatchNorm layers need."""
    training = [module for module in network.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _agree(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 * float(expected.abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=0, atol=tolerance)
