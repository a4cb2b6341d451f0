"""Models from timm, with their published weights."""

import os
from types import ModuleType

import safetensors.torch
from torch import nn

from hpo.core.errors import InputError, missing_extra, suggest
from hpo.core.hyperparameter import Config
from hpo.models.architectures import TIMM_PREFIX
from hpo.models.weights import serialise


def _timm(model: str) -> tuple[ModuleType, str]:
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
    """The mean and standard deviation that the published weights expect."""
    timm, name = _timm(model)
    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"{model}: {error} Try one of {timm.list_pretrained(name.split('.')[0] + '.*')}.") from None
    published = published or timm.models.PretrainedCfg()  # Some models were never trained.
    return list(published.mean), list(published.std)


def fetch(model: str, image_size: int) -> bytes:
    """Downloads the backbone's weights, or takes them from the Hugging Face cache."""
    timm, name = _timm(model)
    if not ((published := timm.models.get_pretrained_cfg(name)) and published.has_weights):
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
    network = _create(
        config["model"], image_size, in_chans=channels, num_classes=num_classes, drop_rate=config["dropout"]
    )
    if weights is not None:
        network.load_state_dict(safetensors.torch.load(weights), strict=False)  # The head is new.
    layers = [layer for layer in backbone_layers(network) if any(True for _ in layer.parameters(recurse=False))]
    for layer in layers[: round(config["freeze"] * len(layers))]:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
    return network


def backbone_layers(network: nn.Module) -> list[nn.Module]:
    """Every module of a timm model but its classifier."""
    classifier = network.get_classifier()  # type: ignore[operator]
    heads = classifier if isinstance(classifier, tuple) else (classifier,)
    in_head = {module for head in heads for module in head.modules()}
    return [module for module in network.modules() if module not in in_head]


def _create(model: str, image_size: int, **arguments: object) -> nn.Module:
    timm, name = _timm(model)
    published = timm.models.get_pretrained_cfg(name)
    # Models with position embeddings must be told the size, and the others refuse the argument.
    sized = {"img_size": image_size} if published and published.fixed_input_size else {}
    network: nn.Module = timm.create_model(name, **sized, **arguments)
    return network
