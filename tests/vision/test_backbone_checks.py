import pytest

from hpo.core.errors import InputError
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.backbones import backbone_sweep, hf_model
from tests.support.sweeps import Notes, run_here


def check(parameters):
    return make_plan(*read_sweep(backbone_sweep(parameters), ()), Notes())


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (
            {"model": "timm/test_resnet", "freeze": [0, 0.5]},
            r"freeze: timm/test_resnet starts from random.*`pretrained: true`",
        ),
        ({"model": ["vit", "timm/inception_v3"], "image_size": 32}, "timm/inception_v3 cannot take 32 px images"),
        ({"model": "timm/test_resnet", "fit_head": True}, "fit_head: timm/test_resnet starts from random"),
        ({"pretrained": [True, False], "freeze": 0.5}, "freeze: .* starts from random.*Give it a `when`"),
        ({"model": "convnext_tiny"}, "Write `model: timm/convnext_tiny`"),
        ({"model": "resnet18", "pretrained": True}, "write `model: timm/resnet18`"),
        ({"model": "facebook/dinov2-small"}, "write `hf/facebook/dinov2-small`"),
        ({"model": "hf/timm/resnet18.a1_in1k"}, "Write `model: timm/resnet18.a1_in1k`"),
        ({"model": "hf/./nowhere"}, "There is no folder .*nowhere"),
        ({"model": "timm/test_vit", "weights": "nowhere.pth"}, "parameters.weights: There is no .*nowhere.pth"),
    ],
)
def test_a_likely_mistake_is_named_with_its_fix(parameters, message):
    with pytest.raises(InputError, match=message):
        check(parameters)


def test_a_backbone_without_stochastic_depth_is_named():
    with pytest.raises(InputError, match=r"drop_path: .* has no stochastic depth"):
        check({"model": hf_model("resnet"), "drop_path": [0, 0.1]})


def test_a_size_that_a_model_cannot_take_is_left_out_of_the_search():
    space = check({"image_size": [4, 28]}).space
    assert [point.params["image_size"] for point in space.points() if space.contains(point.config)] == [28]


def test_run_refuses_to_freeze_random_weights(tmp_path):
    with pytest.raises(InputError, match="starts from random weights"):
        run_here(backbone_sweep({"model": "timm/test_resnet", "freeze": 0.5}), tmp_path)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("pretrained == true", {(True, 0.25), (True, 0.5), (False, 0.0)}),
        ("batch_size > 1", {(True, 0.25), (True, 0.5)}),
    ],
)
def test_under_a_condition_only_pretrained_trials_are_frozen(when, expected):
    space = check({"pretrained": [True, False], "freeze": {"values": [0.25, 0.5], "when": when}}).space
    configs = [point.config for point in space.points() if space.contains(point.config)]
    assert {(config["pretrained"], config["freeze"]) for config in configs} == expected
