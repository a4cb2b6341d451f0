import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

import hpo
from hpo.core.errors import InputError
from hpo.models.backbones import published, timm_models
from hpo.models.backbones.catalogue import RESNET18
from hpo.models.network import build_network
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.backbones import backbone_sweep, download, factory_and_config
from tests.support.sweeps import Notes, run_here

FINETUNE = Path(__file__).parents[3] / "search_spaces" / "finetune.yaml"


@pytest.fixture(scope="module")
def weights():
    return safetensors.torch.load_file(download(RESNET18))


def network_of(model, **settings):
    factory, config = factory_and_config(model, pretrained=True, **settings)
    return build_network(factory.card(config), factory.assets)


def test_the_backbone_is_the_published_one_under_a_new_head(weights):
    state = network_of(RESNET18).state_dict()
    assert [name for name in state if not torch.equal(state[name], weights[name])] == ["fc.weight", "fc.bias"]


def test_fine_tuning_on_grey_images(weights, tmp_path):
    parameters = {"model": RESNET18, "pretrained": True, "freeze": 0.9, "backbone_lr": 0, "lr": [0.01, 0.02]}
    sweep = run_here(backbone_sweep(parameters | {"epochs": 1}), tmp_path, notes=(notes := Notes()))
    assert f"Weights: {RESNET18}, 47 MB from huggingface.co, licence: apache-2.0" in notes

    alone = Path(sweep.best.checkpoint).rename(tmp_path / "alone.safetensors")
    normalise, network, _ = hpo.load_model(alone).module
    config = timm.get_pretrained_cfg("resnet18.a1_in1k")
    expected = (1 - torch.tensor(config.mean)) / torch.tensor(config.std)
    torch.testing.assert_close(normalise(torch.full((1, 1, 1, 1), 255)).flatten(), expected)
    state = network.state_dict()
    assert torch.equal(state["bn1.running_mean"], weights["bn1.running_mean"]), "frozen statistics stay"
    assert network.layer4[1].conv2.weight.requires_grad
    assert torch.equal(state["layer4.1.conv2.weight"], weights["layer4.1.conv2.weight"]), "backbone_lr is 0"
    assert sweep.best.test_accuracy > 0.6


@pytest.mark.parametrize("saved_as", ["folder", "weights.pth", "weights.safetensors"])
def test_local_weights_load_at_another_image_size_as_timm_loads_them(saved_as, tmp_path):
    trained, path = timm.create_model("test_vit", num_classes=7), tmp_path / saved_as
    if saved_as == "folder":
        trained.pretrained_cfg["mean"] = (0.1, 0.2, 0.3)
        timm.models._hub.save_for_hf(trained, path, safe_serialization=True)
    else:
        (torch.save if path.suffix == ".pth" else safetensors.torch.save_file)(trained.state_dict(), path)
    factory, config = factory_and_config("timm/test_vit", weights=str(path))
    card = factory.card({**config, "image_size": 32})
    assert card.mean == ([0.1, 0.2, 0.3] if saved_as == "folder" else [0.5] * 3)

    overlay, images = {"state_dict": trained.state_dict()}, torch.rand(2, 3, 32, 32)
    expected = timm.create_model("test_vit", True, num_classes=0, img_size=32, pretrained_cfg_overlay=overlay)
    found = build_network(card, factory.assets)
    torch.testing.assert_close(found.forward_features(images), expected.forward_features(images))


def test_another_models_weights_are_refused(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"w\.pth does not hold the weights of timm's test_vit"):
        factory_and_config("timm/test_vit", weights=str(tmp_path / "w.pth"))


def test_the_shipped_space_is_valid():
    plan = make_plan(*read_sweep(FINETUNE, ["data.image_size=28"]), Notes())
    assert {"freeze", "backbone_lr"} <= set(plan.space.varied)


@pytest.mark.parametrize(
    ("model", "message"),
    [("timm/resnet81", "timm has no model 'resnet81'. Did you mean"), ("timm/resnet18.a9", "resnet18.a1_in1k")],
)
def test_a_misspelt_name_is_corrected(model, message):
    with pytest.raises(InputError, match=message):
        timm_models.normalisation(model)


def test_a_model_that_was_never_trained_has_no_weights_to_fetch():
    name = next(name for name in timm.list_models() if not timm.is_model_pretrained(name))
    with pytest.raises(InputError, match="no published weights"):
        published.fetch(published.describe(f"timm/{name}", None, Path()), print)


@pytest.mark.parametrize("model", [RESNET18, "timm/test_resnet"])
def test_weights_that_cannot_be_had_name_the_way_out(model, no_hub):
    with pytest.raises(InputError, match=r"(?s)could not be fetched.*HF_HOME"):
        published.fetch(published.describe(model, None, Path()), print)


@pytest.mark.parametrize(("architecture", "mean"), [("test_vit", [0.1, 0.2, 0.3]), ("resnet18", [0.5] * 3)])
def test_a_named_file_of_weights_has_the_normalisation_that_was_saved_beside_it(architecture, mean, tmp_path):
    (tmp_path / "model.safetensors").touch()
    saved = {"architecture": architecture, "pretrained_cfg": {"mean": [0.1, 0.2, 0.3]}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert published.describe("timm/test_vit", "model.safetensors", tmp_path).mean == mean
