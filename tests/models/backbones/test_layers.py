import pytest
import timm
import torch

from hpo.models.backbones.layers import freeze
from hpo.models.card import ModelAssets
from hpo.models.network import build_network
from hpo.training.optimizer import Optimizer
from tests.support.training import card


@pytest.mark.parametrize(("model", "head"), [("test_resnet", "fc."), ("test_vit", "head.")])
def test_freezing_starts_at_the_input_and_spares_the_head(model, head):
    freeze(network := timm.create_model(model), 0.5)
    half = [parameter.requires_grad for parameter in network.parameters()]
    assert half == sorted(half)
    assert 0.3 < sum(half) / len(half) < 0.7
    freeze(network, 1.0)
    assert [name for name, p in network.named_parameters() if p.requires_grad] == [f"{head}weight", f"{head}bias"]


def test_layer_decay_lowers_the_rate_block_by_block():
    settings = card("timm/test_vit", image_size=32, channels=3, lr=5.0, backbone_lr=1.0, layer_decay=0.5)
    network = build_network(settings, ModelAssets())
    rates = {weight: lr for (_, lr, _), group in Optimizer(network, settings.config).groups.items() for weight in group}
    assert (rates[network.head.weight], rates[network.norm.weight]) == (5, 1)
    for distance, block in enumerate(reversed(network.blocks), start=1):
        assert {rates[weight] for weight in block.parameters()} == {0.5**distance}
    assert rates[network.cls_token] == rates[network.patch_embed.proj.weight] == 0.5**7


def test_stochastic_depth_reaches_the_backbone():
    images = torch.rand(8, 3, 32, 32)
    for drop_path in (0.0, 0.5):
        network = build_network(card("timm/test_vit", image_size=32, channels=3, drop_path=drop_path), ModelAssets())
        assert torch.equal(network(images), network(images)) == (drop_path == 0)
