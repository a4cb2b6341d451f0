import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import hpo
from hpo.models.architectures import MODELS
from tests.support.training import SMALLEST

IMAGENET = {"image_size": 224, "channels": 3, "num_classes": 1000}
TORCHVISION_EQUIVALENTS = [
    *((f"resnet{depth}", {}, f"resnet{depth}") for depth in (18, 34, 50, 101, 152)),
    *((f"vgg{depth}", {}, f"vgg{depth}_bn") for depth in (11, 13, 16, 19)),
    ("vgg11", {"batch_norm": False}, "vgg11"),
    ("vit_base", {}, "vit_b_16"),
]


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("name", "settings", "equivalent"), TORCHVISION_EQUIVALENTS, ids=str)
def test_parameter_counts_equal_torchvisions(name, settings, equivalent):
    with torch.device("meta"):
        assert count(hpo.models.build(name, **IMAGENET, **settings)) == count(torchvision.models.get_model(equivalent))


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet50", 25_557_032),
        ("vgg16", 138_365_992),
        ("vit_base", 86_567_656),
        ("vit_small", 22_050_664),
        ("vit_tiny", 5_717_416),
    ],
)
def test_parameter_counts_equal_the_published_ones(name, published):
    with torch.device("meta"):
        assert count(hpo.models.build(name, **IMAGENET)) == published


@pytest.mark.parametrize(
    ("name", "equivalent"),
    [("resnet18", "resnet18"), ("resnet50", "resnet50"), ("vgg16", "vgg16_bn"), ("vit_base", "vit_b_16")],
)
@torch.no_grad()
def test_logits_agree_with_torchvision_given_its_weights(name, equivalent):
    torch.manual_seed(0)
    theirs = torchvision.models.get_model(equivalent).eval()
    for key, tensor in theirs.state_dict().items():
        # Its ViT's head and class token start at zero, and all its norms alike, which would hide a mix-up.
        if tensor.ndim == 1 or key in ("heads.head.weight", "class_token"):
            tensor.add_(0.05 * torch.randn_like(tensor))
    weights = theirs.state_dict()
    keys = sorted(weights, key=lambda key: (key != "class_token", key != "encoder.pos_embedding"))
    with torch.device("meta"):
        ours = hpo.models.build(name, **IMAGENET).eval()
    pairs = zip(ours.state_dict().items(), keys, strict=True)
    ours.load_state_dict({own: weights[key].reshape(tensor.shape) for (own, tensor), key in pairs}, assign=True)

    images = torch.randn(2, 3, 224, 224)
    expected = theirs(images)
    assert (expected[0] - expected[1]).abs().max() > 1e-3
    torch.testing.assert_close(ours(images), expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("size", "channels"), [(28, 1), (32, 3), ((48, 80), 4)], ids=str)
def test_every_model_takes_any_shape(name, size, channels):
    with torch.device("meta"):
        model = hpo.models.build(name, image_size=size, channels=channels, num_classes=7)
        assert model(torch.empty(2, channels, *(size if isinstance(size, tuple) else (size, size)))).shape == (2, 7)


@pytest.mark.parametrize("family", SMALLEST)
def test_loss_reaches_every_weight(family):
    model = hpo.models.build(family, image_size=32, num_classes=3, **SMALLEST[family])
    F.cross_entropy(model(torch.rand(4, 3, 32, 32)), torch.tensor([0, 1, 2, 0])).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or (p.ndim > 1 and not p.grad.any())] == []


@pytest.mark.parametrize("family", SMALLEST)
def test_dropout_acts_in_training_only(family):
    model = hpo.models.build(family, image_size=32, num_classes=3, dropout=0.5, **SMALLEST[family])
    images = torch.rand(4, 3, 32, 32)
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


def test_layer_lists_and_width_shape_the_convolutions():
    def widths(name, **settings):
        model = hpo.models.build(name, image_size=32, num_classes=2, **settings)
        return [layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)]

    assert widths("vgg", layers=[64, "M", 128]) == [64, 128]
    assert widths("vgg", layers=[64, "M", 128], width=16) == [16, 32]
    assert widths("resnet", layers=[1, 1], width=8) == [8, 8, 8, 16, 16, 16]


@pytest.mark.parametrize("name", ["resnet18", "vgg11"])
def test_convolutions_start_from_kaimings_initialisation(name):
    model = hpo.models.build(name, image_size=32, num_classes=10)
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.Conv2d)):
        fan_out = layer.out_channels * layer.kernel_size[0] ** 2
        assert layer.weight.std().item() == pytest.approx((2 / fan_out) ** 0.5, rel=0.1)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnet5O", {}, "Did you mean 'resnet50'"),
        ("vit", {"dept": 2}, "Did you mean 'depth'"),
        ("vit", {"dim": 10, "heads": 4}, "must divide dim"),
        ("vit", {"patch_size": 5}, "must tile"),
        ("vit", {"dropout": 2}, "from 0 to 0.99"),
        ("vgg", {"layers": [64, "X"]}, "must list channels"),
    ],
)
def test_a_wrong_setting_is_named(name, settings, message):
    with pytest.raises(hpo.HpoError, match=message):
        hpo.models.build(name, image_size=32, num_classes=2, **settings)
