"""A candidate's size and cost, found without allocating or training it."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from hpo.domain.assets import Assets
from hpo.domain.card import ModelCard
from hpo.models.network import build_network, count_parameters


def measure(card: ModelCard, assets: Assets, quantity: str) -> int:
    """`num_parameters`, or the `flops` of one image's forward pass."""
    with torch.device("meta"):
        network = build_network(card, assets).eval()
        if quantity == "num_parameters":
            return count_parameters(network)
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, len(card.mean), card.image_size, card.image_size))
    return int(counter.get_total_flops())
