"""The contract of `hf/` models: from pixels to features, each accepted family gives what transformers gives."""

import json
import shutil

import pytest
import torch
import transformers

from hpo.core.errors import InputError
from hpo.models.backbones.hf_families import EMBEDDING_FAMILIES, FAMILIES
from hpo.models.network import Normalise, build_network
from tests.support.backbones import factory_and_config
from tests.support.hf_families import SIZE, processor_of, saved

_NOISE = torch.rand(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
PIXELS = (_NOISE * torch.tensor([[255, 160, 60], [40, 255, 120]])[..., None, None]).to(torch.uint8)


@torch.no_grad()
def features_of_hpo(folder):
    """The input of the head."""
    factory, config = factory_and_config(f"hf/{folder}")
    card = factory.card({**config, "image_size": SIZE})
    network = build_network(card, factory.assets).eval()
    network.head = torch.nn.Identity()
    return network(Normalise(card)(PIXELS))


@torch.no_grad()
def features_of_transformers(family, model, processor):
    as_they_are = {"do_resize": False, "do_center_crop": False, "do_pad": False}
    as_they_are |= {"do_thumbnail": False} if family == "donut-swin" else {}
    images = processor(list(PIXELS), return_tensors="pt", **as_they_are)["pixel_values"]
    if family == "vit_mae":
        model.config.mask_ratio = 0.0
        return model.vit(images).last_hidden_state[:, 0]
    if family in EMBEDDING_FAMILIES:
        return getattr(model, "vision_model", model)(images).pooler_output
    head = next(getattr(model, name) for name in ("fc", "classifier", "head") if hasattr(model, name))
    inputs = []
    with head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        model(images)
    return inputs[0].flatten(1)


def assert_same_features(found, expected):
    between_images = float((expected[0] - expected[1]).abs().max())
    assert between_images > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=between_images / 100)


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_the_head_reads_the_features_of_transformers(family):
    model, folder = saved(family)
    assert_same_features(features_of_hpo(folder), features_of_transformers(family, model, processor_of(family)))


def test_a_processor_may_be_in_processor_config_json(tmp_path):
    model, folder = saved("vit")
    folder = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("preprocessor_config.json"))
    processor = transformers.ViTImageProcessor(image_mean=[10, 20, 30], image_std=[50, 60, 70], do_rescale=False)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict()}))
    assert_same_features(features_of_hpo(folder), features_of_transformers("vit", model, processor))


def test_weights_from_pretraining_get_the_neutral_norm_that_transformers_gives_them(tmp_path):
    transformers.BeitForMaskedImageModeling(saved("beit")[0].config).save_pretrained(tmp_path)
    (processor := processor_of("beit")).save_pretrained(tmp_path)
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert_same_features(features_of_hpo(tmp_path), features_of_transformers("beit", model, processor))


def test_a_grey_model_gets_one_channel(tmp_path):
    config = transformers.ResNetConfig(num_channels=1, embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(image_mean=[0.45], image_std=[0.22]).save_pretrained(tmp_path)
    factory, config = factory_and_config(f"hf/{tmp_path}")
    assert (factory.card(config).mean, factory.card(config).std) == ([0.45], [0.22])


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        ({"image_processor_type": "Siglip2ImageProcessor"}, "cannot be run"),
        ({"image_processor_type": "SuperPointImageProcessor", "do_grayscale": True}, "does more to colours"),
    ],
)
def test_a_processor_that_hpo_cannot_repeat_is_refused(processor, message, tmp_path):
    folder = shutil.copytree(saved("vit")[1], tmp_path / "model")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(InputError, match=message):
        factory_and_config(f"hf/{folder}")
