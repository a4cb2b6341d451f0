"""Tiny backbones with random weights, saved by their own libraries as a user's local weights would be."""

import json
from functools import cache

import torch

from hpo.datasets.cache import cache_folder
from hpo.models.backbones import hub, published
from hpo.models.weights import serialise
from hpo.training.batch_loader import BatchLoader
from hpo.training.model import Model
from hpo.vision.model_factory import ModelFactory, read_builders
from tests.support.builders import NO_VIT
from tests.support.processes import lacking
from tests.support.sweeps import small_sweep
from tests.support.training import card, sample

_TRANSFORMER = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56, "patch_size": 7}
HF_KINDS = {
    "dinov2": ("Dinov2Model", {**_TRANSFORMER, "layerscale_value": 0.5}),
    "vit": ("ViTForImageClassification", {**_TRANSFORMER, "intermediate_size": 64}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}),
}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


@cache
def hf_folder(kind, seed=0):
    import transformers

    class_name, settings = HF_KINDS[kind]
    model_class, folder = getattr(transformers, class_name), cache_folder() / "hf" / f"{kind}-{seed}"
    torch.manual_seed(seed)
    model_class(model_class.config_class(**settings, initializer_range=0.1)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return folder


def hf_model(kind="dinov2"):
    return f"hf/{hf_folder(kind)}"


def download(model):
    try:
        return published.fetch_catalogued(model, lambda message: None)
    except hub.HubError:
        return lacking(f"the weights of {model}")


def factory_and_config(model, images=None, **settings):
    """The factory has fetched the model's weights."""
    factory = ModelFactory(images or sample(), read_builders([], cache_folder()))
    factory.fetch_pretrained([(model, settings.get("weights"))], lambda message: None)
    return factory, card(model, **settings).config


@cache
def timm_weights(name):
    import timm

    torch.manual_seed(0)
    weights = timm.create_model(name, zero_init_last=False) if "resnet" in name else timm.create_model(name)
    (path := cache_folder() / f"{name}.safetensors").write_bytes(serialise(weights.state_dict()))
    return str(path)


def built_backbone(kind="dinov2", loader=None, **settings):
    """`kind` is one of `HF_KINDS`, or one of timm's tiny models, such as `test_resnet`."""
    if kind in HF_KINDS:
        factory, config = factory_and_config(hf_model(kind), **settings)
    else:
        factory, config = factory_and_config(f"timm/{kind}", weights=timm_weights(kind), **settings)
        config["image_size"] = 32
    return Model(factory.card(config), factory.assets, loader or BatchLoader(sample(), torch.device("cpu")), 0)


def backbone_sweep(parameters=None, **sections):
    return small_sweep({**NO_VIT, "model": hf_model(), "lr": None, **(parameters or {})}, **sections)
