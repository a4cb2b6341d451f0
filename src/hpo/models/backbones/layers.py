"""The layers of an outside backbone, from its input to its head: freezing them, and their depth."""

from collections.abc import Iterator

from torch import Tensor, nn


def heads(network: nn.Module) -> tuple[nn.Module, ...]:
    classifier = network.get_classifier()  # type: ignore[operator]
    return classifier if isinstance(classifier, tuple) else (classifier,)


def backbone_layers(network: nn.Module) -> list[nn.Module]:
    """Every module except those of the classifier head."""
    in_head = {module for head in heads(network) for module in head.modules()}
    return [module for module in network.modules() if module not in in_head]


def freeze(network: nn.Module, fraction: float) -> None:
    """Freezes the first `fraction` of the backbone's layers that have parameters."""
    layers = [layer for layer in backbone_layers(network) if list(layer.parameters(recurse=False))]
    for layer in layers[: round(fraction * len(layers))]:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)


def blocks(network: nn.Module) -> list[nn.Module]:
    """The backbone as a list of parts: its repeated blocks, and the modules before, between and after them."""

    def split(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if any(map(_is_a_stack, child.modules())) and not _is_a_residual_block(child, module):
                yield from split(child)
            elif not set(heads(network)) & set(child.modules()):
                yield child

    return list(split(network))


def _is_a_stack(module: nn.Module) -> bool:
    """Whether the module is a list that holds a block, which is a module with modules of its own."""
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    return is_list and any(next(child.children(), None) is not None for child in module.children())


def _is_a_residual_block(child: nn.Module, parent: nn.Module) -> bool:
    """Tells a block whose branch is a list of layers from a stage of blocks, by the shortcut beside that list."""
    return _is_a_stack(parent) and hasattr(child, "shortcut")


def distances_from_head(network: nn.Module) -> dict[Tensor, int]:
    """For each of the backbone's parameters, the number of blocks with parameters that come after it."""
    with_parameters = [block for block in blocks(network) if next(block.parameters(), None) is not None]
    distances = {
        parameter: distance
        for distance, block in enumerate(reversed(with_parameters))
        for parameter in block.parameters()
    }
    distance, found = len(with_parameters) - 1, dict[Tensor, int]()
    # A parameter outside all blocks, such as a class token, belongs with the one that is listed before it.
    for parameter in (each for layer in backbone_layers(network) for each in layer.parameters(recurse=False)):
        distance = found[parameter] = distances.get(parameter, distance)
    return found
