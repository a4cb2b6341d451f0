"""Builds the network that a model card describes (built-in, a backbone or a user's own), and normalises its input."""

from collections.abc import Mapping

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from hpo.core.hyperparameter import defaults_of
from hpo.models import builders
from hpo.models.architectures import declarations_of, is_backbone, is_builder, weights_key
from hpo.models.backbones import hf_models, layers, timm_models
from hpo.models.card import ModelAssets, ModelCard, PretrainedWeights
from hpo.models.kernel_head import KernelHead
from hpo.models.registry import build
from hpo.models.weights import deserialise


def build_network(card: ModelCard, assets: ModelAssets, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
    """A new network for `card`: randomly initialised, apart from any pretrained backbone in `assets`.

    `weights` are that backbone's, if the caller has read them already. The network may keep and change them.
    """
    return _construct(card, assets, weights).to(memory_format=_memory_format(card))


def _memory_format(card: ModelCard) -> torch.memory_format:
    # Convolutions are faster with channels last, but a user's model may call `view`, which needs the default layout.
    return torch.preserve_format if is_builder(card.config["model"]) else torch.channels_last


def _construct(card: ModelCard, assets: ModelAssets, weights: Mapping[str, Tensor] | None) -> nn.Module:
    config, model = card.config, card.config["model"]
    shape = {"image_size": card.image_size, "channels": len(card.mean), "num_classes": len(card.classes)}
    if is_builder(model):
        return builders.build(model, assets, {**config, **shape})
    if not is_backbone(model):
        return build(model, **shape, **{name: config[name] for name in declarations_of(model) if name in config})
    config = defaults_of(declarations_of(model)) | dict(config)  # A stored card may be older than a hyperparameter.
    pretrained = pretrained_weights(card, assets)
    if pretrained and weights is None:
        weights = deserialise(pretrained.content)
    if card.architecture is None:
        network = timm_models.build(config, weights=weights, **shape)
    else:
        network = hf_models.build(
            config,
            card.architecture,
            weights=weights,
            bgr=card.bgr,
            classifier_pooling=card.classifier_pooling,
            **shape,
        )
    if card.kernel_centres:
        _use_kernel_head(network, card.kernel_centres)
    layers.freeze(network, config["freeze"])
    return network


def _use_kernel_head(network: nn.Module, centres: int) -> None:
    """Replaces a head that is one linear layer. No other can be fitted, which a trial finds out and reports."""
    head = layers.heads(network)[0]
    if isinstance(head, nn.Linear):
        name = next(name for name, module in network.named_modules() if module is head)
        network.set_submodule(name, KernelHead(head.in_features, centres, head.out_features))


def pretrained_weights(card: ModelCard, assets: ModelAssets) -> PretrainedWeights | None:
    key = weights_key(card.config)
    return assets.pretrained.get(key) if key else None


def input_error(card: ModelCard) -> Exception | None:
    """What the card's network raises when it is built and given an image, if anything."""
    for device in ("meta", "cpu"):  # The meta device is quick, but lacks some operations.
        try:
            with torch.device(device), torch.no_grad():
                build_network(card, ModelAssets()).eval()(torch.zeros(1, len(card.mean), *[card.image_size] * 2))
        except Exception as error:
            failure = error
        else:
            return None
    return failure


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


class Normalise(nn.Module):
    """Maps (batch, channel, height, width) pixels in 0..255 to `(pixel / 255 - mean) / std`, as the card specifies."""

    scale: Tensor
    shift: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        mean, std = (rearrange(torch.tensor(values), "c -> 1 c 1 1") for values in (card.mean, card.std))
        self.channels_last = _memory_format(card) == torch.channels_last
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)

    def forward(self, pixels: Tensor) -> Tensor:
        images = torch.addcmul(self.shift, pixels.float(), self.scale)
        return images if self.channels_last else images.contiguous()


def measure(card: ModelCard, assets: ModelAssets, quantity: str) -> int:
    """Counts a network's `num_parameters`, or the `flops` of one image's forward pass, on torch's meta device."""
    with torch.device("meta"):
        network = build_network(card, assets).eval()
        if quantity == "num_parameters":
            return count_parameters(network)
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, len(card.mean), card.image_size, card.image_size))
    return int(counter.get_total_flops())
