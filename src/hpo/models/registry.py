"""The table of builders."""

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
    """Builds one of the built-in models, with `settings` over its defaults.

    A ViT also takes `encoder`, a module of the caller's own in place of its blocks, and with
    `num_classes=0` returns its tokens.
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
