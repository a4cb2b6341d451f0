"""Builds timm models, and fetches their pretrained weights and input normalisation."""

import os
from types import ModuleType

import safetensors.torch
from torch import nn

from hpo.core.errors import InputError, missing_extra, suggest
from hpo.core.hyperparameter import Config
from hpo.models.architectures import TIMM_PREFIX
from hpo.models.weights import serialise


def _timm(model: str) -> tuple[ModuleType, str]:
    """Imports timm, and returns the module and timm's own name for `model`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read when timm imports the hub's client.
    try:
        import timm
    except ImportError:
        raise missing_extra(model, "timm") from None
    name = model.removeprefix(TIMM_PREFIX)
    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'. {suggest(name, timm.list_models(f'{name[:2]}*')[:200])}")
    return timm, name


def normalisation(model: str) -> tuple[list[float], list[float]]:
    """The mean and standard deviation per channel that the pretrained weights expect of their input."""
    timm, name = _timm(model)
    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"{model}: {error} Try one of {timm.list_pretrained(name.split('.')[0] + '.*')}.") from None
    published = published or timm.models.PretrainedCfg()  # Some of timm's models have no pretrained config.
    return list(published.mean), list(published.std)


def fetch(model: str, image_size: int) -> bytes:
    """The pretrained backbone's weights as safetensors, downloaded unless they are in the Hugging Face cache."""
    timm, name = _timm(model)
    published = timm.models.get_pretrained_cfg(name)
    if not (published and published.has_weights):
        raise InputError(f"timm has no published weights for '{name}'. Choose another model, or remove `pretrained`.")
    try:
        backbone = _create(model, image_size, pretrained=True, num_classes=0)
    except Exception as error:
        raise InputError(
            f"The weights of {model} could not be fetched: {error}\n"
            "Run once where huggingface.co can be reached, or point HF_HOME at a cache that has them."
        ) from error
    return serialise(backbone.state_dict())


def build(config: Config, *, image_size: int, channels: int, num_classes: int, weights: bytes | None) -> nn.Module:
    """Builds a timm model, loads `weights` into its backbone, and freezes the first `freeze` fraction of that."""
    network = _create(
        config["model"], image_size, in_chans=channels, num_classes=num_classes, drop_rate=config["dropout"]
    )
    if weights is not None:
        network.load_state_dict(safetensors.torch.load(weights), strict=False)  # `weights` has no classifier head.
    layers = [layer for layer in backbone_layers(network) if list(layer.parameters(recurse=False))]
    for layer in layers[: round(config["freeze"] * len(layers))]:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
    return network


def backbone_layers(network: nn.Module) -> list[nn.Module]:
    """Every module of a timm model except those of its classifier head."""
    classifier = network.get_classifier()  # type: ignore[operator]
    heads = classifier if isinstance(classifier, tuple) else (classifier,)
    in_head = {module for head in heads for module in head.modules()}
    return [module for module in network.modules() if module not in in_head]


def _create(model: str, image_size: int, **arguments: object) -> nn.Module:
    timm, name = _timm(model)
    published = timm.models.get_pretrained_cfg(name)
    # Models with position embeddings need `img_size`, and the others reject that argument.
    size_argument = {"img_size": image_size} if published and published.fixed_input_size else {}
    network: nn.Module = timm.create_model(name, **size_argument, **arguments)
    return network
