import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import hf_hub_download

import hpo
from hpo.core.errors import InputError
from hpo.models import pretrained
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.builders import NO_VIT
from tests.support.processes import lacking
from tests.support.sweeps import Notes, run_here, small_sweep

MODEL = "timm/resnet18.a1_in1k"
FINETUNE = Path(__file__).parents[2] / "search_spaces" / "finetune.yaml"


@pytest.fixture(scope="module")
def published():
    try:
        pretrained.fetch(MODEL, 32)
    except InputError:
        lacking(f"the weights of {MODEL}")
    return safetensors.torch.load_file(hf_hub_download(MODEL, "model.safetensors", local_files_only=True))


def build(model=MODEL, freeze=0.0, weights=None):
    config = {"model": model, "dropout": 0.0, "freeze": freeze}
    return pretrained.build(config, image_size=32, channels=3, num_classes=3, weights=weights)


def test_the_backbone_is_the_published_one_under_a_new_head(published):
    state = build(weights=pretrained.fetch(MODEL, 32)).state_dict()
    assert [name for name in state if not torch.equal(state[name], published[name])] == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize(("model", "head"), [("timm/test_resnet", "fc."), ("timm/test_vit", "head.")])
def test_freezing_starts_at_the_input_and_spares_the_head(model, head):
    half = [parameter.requires_grad for parameter in build(model, 0.5).parameters()]
    assert half == sorted(half)
    assert 0.3 < sum(half) / len(half) < 0.7
    network = build(model, 1.0)
    assert [name for name, p in network.named_parameters() if p.requires_grad] == [f"{head}weight", f"{head}bias"]
    assert network(torch.rand(2, 3, 32, 32)).shape == (2, 3)


def test_fine_tuning_on_grey_images(published, tmp_path, monkeypatch):
    fetched, fetch = [], pretrained.fetch
    monkeypatch.setattr(pretrained, "fetch", lambda *arguments: fetched.append(arguments) or fetch(*arguments))
    parameters = {"model": MODEL, "pretrained": True, "freeze": 0.9, "backbone_lr": 0, "lr": [0.01, 0.02], "epochs": 1}
    sweep = run_here(small_sweep({**NO_VIT, **parameters}), tmp_path)
    assert (len(sweep.trials), len(fetched)) == (2, 1)

    normalise, network = hpo.load_model(sweep.folder).module
    config = timm.get_pretrained_cfg("resnet18.a1_in1k")
    expected = (1 - torch.tensor(config.mean)) / torch.tensor(config.std)
    torch.testing.assert_close(normalise(torch.full((1, 1, 1, 1), 255)).flatten(), expected)
    state = network.state_dict()
    assert torch.equal(state["bn1.running_mean"], published["bn1.running_mean"]), "frozen statistics stay"
    assert network.layer4[1].conv2.weight.requires_grad
    assert torch.equal(state["layer4.1.conv2.weight"], published["layer4.1.conv2.weight"]), "backbone_lr is 0"
    assert sweep.best.test_accuracy > 0.6


def test_the_shipped_space_is_valid():
    plan = make_plan(*read_sweep(FINETUNE, ["data.image_size=28"]), Notes())
    assert {"freeze", "backbone_lr"} <= set(plan.space.varied)


@pytest.mark.parametrize(
    ("model", "message"),
    [("timm/resnet81", "timm has no model 'resnet81'. Did you mean"), ("timm/resnet18.a9", "resnet18.a1_in1k")],
)
def test_a_misspelt_name_is_corrected(model, message):
    with pytest.raises(InputError, match=message):
        pretrained.normalisation(model)


def test_a_model_that_was_never_trained_has_no_weights_to_fetch():
    name = next(name for name in timm.list_models() if not timm.is_model_pretrained(name))
    assert len(pretrained.normalisation(f"timm/{name}")[0]) == 3
    with pytest.raises(InputError, match="no published weights"):
        pretrained.fetch(f"timm/{name}", 32)


def test_weights_that_cannot_be_had_name_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)could not be fetched.*HF_HOME"):
        pretrained.fetch(MODEL, 32)


def test_without_timm_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install '\.\[timm\]'"):
        pretrained.normalisation(MODEL)
