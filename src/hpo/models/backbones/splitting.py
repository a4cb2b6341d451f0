"""Splits a network into its frozen first part and the rest, so that the first part's output can be cached.

Networks do not say how their modules are connected. So a split is tried on an example, and is used only if its two
parts together give the network's own output.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpo.models.backbones.layers import backbone_layers, blocks, heads

HEAD = "head"
_CUTS_TRIED = 3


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


class _Reached(Exception):
    """Ends a forward pass early. Its argument is the tensor at that point."""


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
    """The longest first part that is frozen, and the rest. None if there is none that can be split off."""
    if not any(p.requires_grad for layer in backbone_layers(network) for p in layer.parameters(recurse=False)):
        return split_at_head(network, example, dropout)
    frozen = list(takewhile(lambda block: not any(p.requires_grad for p in block.parameters()), blocks(network)))
    if sum(1 for block in frozen for _ in block.parameters()) == 0:
        return None
    outputs: dict[nn.Module, Any] = {}
    hooks = [block.register_forward_hook(lambda module, _, out: outputs.update({module: out})) for block in frozen]
    with torch.enable_grad(), evaluating(network):
        logits = network(example).detach()
    for hook in hooks:
        hook.remove()

    shapes = {block: out.shape[1:] for block, out in outputs.items() if isinstance(out, Tensor)}
    names = {module: name for name, module in network.named_modules()}
    for last in [block for block in reversed(shapes) if not outputs[block].requires_grad][:_CUTS_TRIED]:
        skipped = dict(list(shapes.items())[: list(shapes).index(last)])
        split = _split_after(network, last, skipped, example.shape[1:], names[last], shapes[last])
        try:
            with torch.no_grad(), evaluating(network):
                if _agree(split.rest(split.frozen(example)), logits):
                    return split
        except RuntimeError:  # The code between two blocks could not work on the placeholders.
            continue
    return None


def _split_after(
    network: nn.Module,
    last: nn.Module,
    skipped: Mapping[nn.Module, torch.Size],
    image_shape: torch.Size,
    name: str,
    shape: torch.Size,
) -> NetworkSplit:
    def stop(module: nn.Module, arguments: Any, output: Tensor) -> None:
        raise _Reached(output)

    def frozen(images: Tensor) -> Tensor:
        try:
            with last.register_forward_hook(stop):
                network(images)
        except _Reached as reached:
            features: Tensor = reached.args[0]
        return features

    def rest(features: Tensor) -> Tensor:
        """Runs the network's own `forward`, in which the frozen blocks return placeholders and the last `features`."""

        def placeholder(of_shape: torch.Size) -> Tensor:
            return features.new_zeros(()).expand(len(features), *of_shape)

        with _returning({block: placeholder(each) for block, each in skipped.items()} | {last: features.clone()}):
            logits: Tensor = network(placeholder(image_shape))
        return logits

    return NetworkSplit(name, frozen, rest, shape)


@contextmanager
def _returning(outputs: Mapping[nn.Module, Tensor]) -> Iterator[None]:
    for module, output in outputs.items():
        module.forward = lambda *_, output=output, **__: output
    try:
        yield
    finally:
        for module in outputs:
            del module.forward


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
