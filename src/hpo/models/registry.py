"""Builds a built-in model from its name and settings."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hpo.core.errors import InputError, suggest
from hpo.core.hyperparameter import defaults_of
from hpo.models.architectures import MODELS, ImageSize, broken_rule, declarations_of
from hpo.models.resnet import ResNet
from hpo.models.vgg import VGG
from hpo.models.vit import ViT

MODEL_CLASSES: dict[str, Callable[..., nn.Module]] = {"resnet": ResNet, "vgg": VGG, "vit": ViT}


def build(name: str, *, image_size: ImageSize, channels: int = 3, num_classes: int, **settings: Any) -> nn.Module:
    """Builds a randomly initialised ViT, ResNet or VGG.

    Args:
        name: A family (`vit`, `resnet` or `vgg`), or a preset such as `vit_tiny`, `resnet50` or `vgg16`.
        image_size: The side of a square image in pixels, or (height, width).
        channels: The number of input channels.
        num_classes: The number of logits. With 0, a ViT has no head and returns its tokens.
        **settings: Hyperparameters that override the model's defaults, named as in docs/parameters.md. A ViT also
            takes `encoder`, a module that replaces its blocks and maps (batch, token, dim) to the same shape.

    Returns:
        A module that maps normalised (batch, channel, height, width) images to (batch, class) logits.

    Raises:
        HpoError: The name or a setting is unknown, or a value is invalid.

    Example:
        >>> vit = hpo.models.build("vit", image_size=32, num_classes=10, dim=192, depth=6, heads=3)
        >>> vit(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 10])
    """
    if name not in MODELS:
        raise InputError(f"There is no built-in model '{name}'. {suggest(name, MODELS)}")
    family, declarations = MODELS[name].family, declarations_of(name)
    config = defaults_of(declarations)
    for key, value in settings.items():
        if key == "encoder" and family == "vit":
            config[key] = value
        elif key not in declarations:
            raise InputError(f"{name} has no setting '{key}'. {suggest(key, declarations)}")
        else:
            try:
                config[key] = declarations[key].parse(list(value) if isinstance(value, tuple) else value)
            except ValueError as error:
                raise InputError(f"{key}: {error}") from None
    if rule := broken_rule(name, config, image_size):
        raise InputError(f"{rule}.")
    return MODEL_CLASSES[family](image_size=image_size, channels=channels, num_classes=num_classes, **config)
