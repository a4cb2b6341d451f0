import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from hpo.core.errors import InputError
from hpo.models.backbones.catalogue import CATALOGUE, DINOV2_SMALL, RESNET18
from hpo.models.network import build_network
from tests.support.backbones import HF_KINDS, MEAN, download, factory_and_config, hf_folder, hf_model


def features_and_card(model, images):
    factory, config = factory_and_config(model)
    card = factory.card({**config, "image_size": images.shape[-1]})
    network = build_network(card, factory.assets).eval()
    return network.backbone(images), network, card


@pytest.mark.parametrize("size", [28, 60])
@pytest.mark.parametrize("kind", HF_KINDS)
def test_the_features_are_those_of_transformers_at_any_size(kind, size):
    images = torch.randn(2, 3, size, size)
    features, _, card = features_and_card(hf_model(kind), images)
    reference = transformers.AutoModel.from_pretrained(hf_folder(kind))
    if kind == "vit":  # Its published classifier reads the class token, and has no pooler.
        expected = reference(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    else:
        expected = reference(images).pooler_output.flatten(1)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
    assert card.mean == MEAN


@pytest.mark.parametrize("kind", HF_KINDS)
def test_stored_tensors_have_their_published_names_whatever_transformers_calls_them(kind):
    _, network, _ = features_and_card(hf_model(kind), torch.zeros(1, 3, 28, 28))
    published = {
        name.removeprefix(f"{kind}.") for name in safetensors.torch.load_file(hf_folder(kind) / "model.safetensors")
    }
    assert network.state_dict().keys() - published == {"hpo_head.weight", "hpo_head.bias"}


def test_the_published_dinov2_gives_the_features_of_transformers_and_the_catalogue_describes_it():
    folder, images = download(DINOV2_SMALL).parent, torch.randn(1, 3, 84, 84)
    expected = transformers.AutoModel.from_pretrained(folder)(images).pooler_output
    torch.testing.assert_close(features_and_card(DINOV2_SMALL, images)[0], expected, atol=1e-3, rtol=1e-3)
    for model in (DINOV2_SMALL, RESNET18):
        assert round(download(model).stat().st_size / 1e6) == CATALOGUE[model].megabytes
        factory, config = factory_and_config(model, pretrained=True)
        assert CATALOGUE[model].flops(224) == pytest.approx(
            factory.measure({**config, "image_size": 224}, "flops"), 0.05
        )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("preprocessor_config.json", "needs a preprocessor_config.json"),
        ("model.safetensors", "The weights in .* cannot be read"),
        ({"num_hidden_layers": 5}, "lacks 16 of the model's tensors"),
        ({"model_type": "bert"}, "is of the type 'bert', for which hpo knows no features"),
        ({"model_type": "mine"}, "is of the type 'mine'.*convnext"),
    ],
)
def test_a_folder_that_is_not_a_whole_image_model_is_refused(damage, message, tmp_path):
    folder = shutil.copytree(hf_folder("vit"), tmp_path / "model")
    if isinstance(damage, str):
        (folder / damage).unlink()
    else:
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | damage))
    with pytest.raises(InputError, match=message):
        factory_and_config(f"hf/{folder}")
