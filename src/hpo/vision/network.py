"""Builds the network that a model card describes (built-in, timm or a user's own), and normalises its input."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from hpo.models import pretrained
from hpo.models.architectures import TIMM_PREFIX, declarations_of, is_builder
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.registry import build
from hpo.vision import builders


def build_network(card: ModelCard, assets: ModelAssets) -> nn.Module:
    """A new network for `card`: randomly initialised, apart from any pretrained backbone in `assets`."""
    return _construct(card, assets).to(memory_format=_memory_format(card))


def _memory_format(card: ModelCard) -> torch.memory_format:
    # Convolutions are faster with channels last, but a user's model may call `view`, which needs the default layout.
    return torch.preserve_format if is_builder(card.config["model"]) else torch.channels_last


def _construct(card: ModelCard, assets: ModelAssets) -> nn.Module:
    config, model = card.config, card.config["model"]
    shape = {"image_size": card.image_size, "channels": len(card.mean), "num_classes": len(card.classes)}
    if is_builder(model):
        return builders.build(model, assets, {**config, **shape})
    if model.startswith(TIMM_PREFIX):
        weights = assets.pretrained.get(model) if config["pretrained"] else None
        return pretrained.build(config, weights=weights, **shape)
    return build(model, **shape, **{name: config[name] for name in declarations_of(model) if name in config})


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
