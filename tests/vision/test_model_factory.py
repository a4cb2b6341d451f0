"""Sweeps and models keep the pixels and pooling that their scores were measured with."""

import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers

import hpo
from hpo.core.errors import InputError
from hpo.inference.export import export
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.network import Normalise, build_network
from hpo.training.batch_loader import BatchLoader
from hpo.training.learner import create_learner
from hpo.training.model import Model
from tests.support.backbones import backbone_sweep, factory_and_config, hf_model
from tests.support.hf_families import SIZE, saved
from tests.support.sweeps import find_model, run_here

PIXELS = 255 * torch.rand(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


def sweep_of(folder, trials=1):
    parameters = {"model": f"hf/{folder}", "image_size": SIZE, "epochs": 1, "freeze": 1, "lr": [0.01, 0.02]}
    return backbone_sweep(parameters, budget={"trials": trials}, search={"sampler": "random"})


def test_a_sweep_whose_scores_came_from_other_pooling_still_predicts_but_does_not_continue(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_hpo:
        earlier_hpo.setattr("hpo.models.backbones.hf_families.CLASSIFIER_FAMILIES", ())
        sweep = run_here(sweep_of(saved("beit")[1]), tmp_path)
    assert not find_model(sweep.folder).card.classifier_pooling
    assert hpo.load_model(sweep.folder).module(PIXELS).shape == (2, 3)
    with pytest.raises(InputError, match="other pixels or pooling than it would get now"):
        run_here(sweep_of(saved("beit")[1], trials=2), tmp_path)


@pytest.mark.parametrize("family", ["beit", "mobilevit"])
@torch.no_grad()
def test_a_card_of_format_2_keeps_rgb_and_the_base_models_pooling(family):
    folder = saved(family)[1]
    _, config = factory_and_config(f"hf/{folder}")
    written = {"format": 2, "config": config, "classes": ["a", "b"], "image_size": SIZE, "channels": 3}
    written |= {"mean": [0] * 3, "std": [1] * 3, "architecture": json.loads((folder / "config.json").read_text())}
    card = ModelCard.from_json(json.dumps(written))
    network = build_network(card, ModelAssets()).eval()
    published = safetensors.torch.load_file(folder / "model.safetensors")
    network.load_state_dict({name.removeprefix(f"{family}."): each for name, each in published.items()}, strict=False)

    output = transformers.AutoModel.from_pretrained(folder)(PIXELS / 255)
    expected = output.last_hidden_state[:, 0] if family == "beit" else output.pooler_output
    torch.testing.assert_close(network(Normalise(card)(PIXELS)), network.head(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["beit", "mobilevit"])
@torch.no_grad()
def test_an_export_has_the_features_of_transformers_without_its_source(family, tmp_path, no_hub):
    folder = shutil.copytree(saved(family)[1], tmp_path / "source")
    with torch.enable_grad():
        export(find_model(run_here(sweep_of(folder), tmp_path).folder), tmp_path / "model")
    images = transformers.AutoImageProcessor.from_pretrained(folder)(
        list(PIXELS.byte()), do_resize=False, do_center_crop=False, return_tensors="pt"
    )
    shutil.rmtree(folder)
    module = hpo.load_model(tmp_path / "model").module
    expected = module[1].head(saved(family)[0].base_model(**images).pooler_output)
    torch.testing.assert_close(module(PIXELS.byte()), expected, atol=1e-3, rtol=1e-3)


def test_features_that_were_cached_for_rgb_are_not_served_for_bgr():
    # The colour channels of a grey image differ only after a normalisation that treats them differently.
    factory, config = factory_and_config(f"hf/{saved('mobilevit')[1]}", freeze=1)
    card = replace(factory.card({**config, "image_size": SIZE}), mean=[0.0, 0.5, 1.0])
    loader = BatchLoader(factory.images, torch.device("cpu"))
    models = (Model(replace(card, bgr=bgr), factory.assets, loader, seed=0) for bgr in (False, True))
    rgb, bgr = (create_learner(model).inputs.take(loader.rows("val")[:2])[0] for model in models)
    assert not torch.allclose(rgb, bgr)


def test_a_sweep_refuses_to_continue_with_an_edited_processor(tmp_path):
    folder = shutil.copytree(saved("vit")[1], tmp_path / "source")
    run_here(sweep_of(folder), tmp_path)
    assert len(run_here(sweep_of(folder, trials=2), tmp_path).trials) == 2
    transformers.ViTImageProcessor(image_mean=[0.1] * 3).save_pretrained(folder)
    with pytest.raises(InputError, match="Its processor has changed"):
        run_here(sweep_of(folder, trials=2), tmp_path)


def test_a_size_between_whole_patches_is_rounded_so_that_the_last_corner_counts():
    factory, config = factory_and_config(hf_model())
    config["image_size"] = 26
    card = factory.card(config)
    network, images = build_network(card, factory.assets).eval(), torch.zeros(2, 3, card.image_size, card.image_size)
    images[1, :, -1, -1] = 5
    features = network(images)
    assert card.image_size == 28 and not torch.allclose(*features)
    assert replace(factory, fills_patches=False).card(config).image_size == 26
