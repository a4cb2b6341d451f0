"""From a model card to a network, whoever wrote the architecture."""

import torch
from einops import rearrange
from torch import Tensor, nn

from hpo.domain.architectures import TIMM_PREFIX, declarations_of, is_builder
from hpo.domain.assets import Assets
from hpo.domain.card import ModelCard
from hpo.models import builders, pretrained
from hpo.models.table import build


def build_network(card: ModelCard, assets: Assets) -> nn.Module:
    return _construct(card, assets).to(memory_format=_layout(card))


def _layout(card: ModelCard) -> torch.memory_format:
    # Convolutions are faster with channels last, but a user's `view` may count on the default layout.
    return torch.preserve_format if is_builder(card.config["model"]) else torch.channels_last


def _construct(card: ModelCard, assets: Assets) -> nn.Module:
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
    """Takes (batch, channel, height, width) pixels in 0..255 to what the network was trained on."""

    scale: Tensor
    shift: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        mean, std = (rearrange(torch.tensor(values), "c -> 1 c 1 1") for values in (card.mean, card.std))
        self.channels_last = _layout(card) == torch.channels_last
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)

    def forward(self, pixels: Tensor) -> Tensor:
        images = torch.addcmul(self.shift, pixels.float(), self.scale)
        return images if self.channels_last else images.contiguous()
