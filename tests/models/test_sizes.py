import pytest

from hpo.models.architectures import MODELS
from hpo.models.card import ModelAssets
from hpo.models.network import measure
from hpo.models.sizes import size_of
from tests.support.training import card

VARIANTS = [
    ("vit", {"pool": "mean", "norm": "post", "qkv_bias": False}),
    ("vit", {"conv_stem": True, "dim_head": 5, "heads": 3, "mlp_dim": 7, "patch_size": 14, "channels": 3}),
    ("resnet", {"block": "bottleneck", "layers": [2, 1, 1], "image_size": 75}),
    ("resnet", {"layers": [1, 2, 1, 1], "layout": "imagenet"}),
    ("vgg11", {"batch_norm": False, "width": 10, "image_size": 70}),
    ("vgg16", {"image_size": 224, "channels": 3, "classes": 1000}),
]


@pytest.mark.parametrize(("model", "settings"), [*((model, {}) for model in MODELS), *VARIANTS], ids=str)
def test_arithmetic_agrees_with_what_torch_counts(model, settings):
    described = card(model, **settings)
    assert size_of(described) == tuple(measure(described, ModelAssets(), name) for name in ("num_parameters", "flops"))
