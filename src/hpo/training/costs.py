"""What a trial's network costs to use, for a Pareto search."""

import time
from dataclasses import replace
from statistics import median

import torch
from torch import nn

from hpo.domain.assets import Assets
from hpo.domain.card import ModelCard

_WARM_UP_PASSES = 3
_PASSES = 30
_ENOUGH_SECONDS = 1.0


def measure_cost(name: str, network: nn.Module, card: ModelCard, assets: Assets, device: torch.device) -> float:
    if name == "latency_ms":
        return _latency_ms(network, card, device)
    from hpo.models.measure import measure

    # As a constraint counts it, so that the two agree.
    return measure(card, replace(assets, pretrained={}), name)


@torch.no_grad()
def _latency_ms(network: nn.Module, card: ModelCard, device: torch.device) -> float:
    """The median time for one image, in fp32."""
    network.eval()
    image = torch.zeros(1, len(card.mean), card.image_size, card.image_size, device=device)
    seconds: list[float] = []
    while len(seconds) < _WARM_UP_PASSES + _PASSES and sum(seconds[_WARM_UP_PASSES:]) < _ENOUGH_SECONDS:
        started = time.perf_counter()
        network(image).cpu()  # The copy waits for a GPU.
        seconds.append(time.perf_counter() - started)
    return 1000 * median(seconds[_WARM_UP_PASSES:])
