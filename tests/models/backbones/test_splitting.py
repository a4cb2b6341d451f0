import pytest
import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hpo.models.backbones.layers import freeze
from hpo.models.backbones.splitting import HEAD, split_after_frozen
from hpo.models.network import build_network
from tests.support.backbones import HF_KINDS, factory_and_config, hf_model

TIMM_MODELS = ("test_resnet", "test_vit", "test_convnext", "test_efficientnet")
CHAINS = ("test_resnet", "test_efficientnet", "dinov2")


def network_of(name):
    if name in TIMM_MODELS:
        return timm.create_model(name, num_classes=3, **({"img_size": 32} if name == "test_vit" else {}))
    factory, config = factory_and_config(hf_model(name))
    return build_network(factory.card({**config, "image_size": 32}), factory.assets)


def gradients_and_flops(network, forward, inputs):
    network.zero_grad()
    with FlopCounterMode(display=False) as counter:
        logits = forward(inputs)
    logits.square().sum().backward()
    return [weight.grad for weight in network.parameters() if weight.requires_grad], counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "fraction"),
    [*((name, 1) for name in (*TIMM_MODELS, *HF_KINDS)), *((name, 0.6) for name in CHAINS)],
)
def test_the_rest_gives_the_whole_networks_gradients_for_less_work(name, fraction):
    network, images = network_of(name).eval(), torch.randn(3, 3, 32, 32)
    freeze(network, fraction)
    split = split_after_frozen(network, torch.randn(2, 3, 32, 32), dropout=0.0)
    assert (split.name == HEAD) == (fraction == 1)
    features = split.frozen(images).detach()
    assert features.shape[1:] == split.shape
    found, fewer_flops = gradients_and_flops(network, split.rest, features)
    expected, flops = gradients_and_flops(network, network, images)
    torch.testing.assert_close(found, expected)
    assert fewer_flops < 0.7 * flops


@pytest.mark.parametrize("name", ["test_vit", "vit"])
def test_a_network_that_does_more_than_run_its_blocks_is_not_split(name):
    freeze(network := network_of(name), 0.6)
    assert split_after_frozen(network, torch.randn(2, 3, 32, 32), dropout=0.0) is None


def test_a_frozen_position_grid_is_resized_once_and_follows_new_weights():
    network, images = network_of("dinov2").eval(), torch.randn(2, 3, 32, 32)
    expected = network(images)
    freeze(network, 1)
    with torch.profiler.profile() as profile:
        assert all(network(images).equal(expected) for _ in range(3))
    assert [event.name for event in profile.events()].count("aten::upsample_bicubic2d") == 1
    network.load_state_dict(
        {name: 2 * tensor if "position" in name else tensor for name, tensor in network.state_dict().items()}
    )
    assert not network(images).allclose(expected)


def test_a_network_whose_early_output_bypasses_the_cut_is_not_split():
    class Bypass(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(4))
            self.head = nn.Linear(4, 2)

        def get_classifier(self):
            return self.head

        def forward(self, images):
            return self.head(nn.Sequential(*self.layers)(images) + images)

    freeze(network := Bypass(), 0.5)
    assert split_after_frozen(network, torch.randn(2, 4), dropout=0.0) is None
