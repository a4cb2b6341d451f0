import torch
import transformers

from hpo.models.backbones.dinov2 import drop_patches
from tests.support.backbones import built_backbone, hf_folder


def test_multi_layer_features_are_the_normalised_hidden_states_of_transformers():
    images, reference = torch.randn(2, 3, 28, 28), transformers.AutoModel.from_pretrained(hf_folder("dinov2"))
    after = [reference.layernorm(each) for each in reference(images, output_hidden_states=True).hidden_states]
    expected = torch.cat([after[4][:, 0], after[2][:, 0], after[2][:, 1:].mean(1), after[3][:, 1:].mean(1)], dim=1)
    found = built_backbone(features="multi_layer").network.eval().backbone(images)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_pooled_features_are_three_poolings_of_the_later_hidden_states_of_transformers():
    images, reference = torch.randn(2, 3, 28, 28), transformers.AutoModel.from_pretrained(hf_folder("dinov2"))
    after = [reference.layernorm(each) for each in reference(images, output_hidden_states=True).hidden_states[2:]]
    pooled = [part for each in after for part in (each[:, 0], each[:, 1:].amax(1), each[:, 1:].mean(1))]
    found = built_backbone(features="pooled").network.eval().backbone(images)
    torch.testing.assert_close(found, torch.cat([pooled.pop(-3), *pooled], dim=1), atol=1e-4, rtol=1e-4)


def test_each_image_keeps_its_class_token_and_a_choice_of_patches_of_its_own():
    kept = drop_patches(torch.arange(65.0).expand(4, 3, 65).mT, 0.75)[:, :, 0].tolist()
    assert {(tokens[0], len(tokens), len(set(tokens))) for tokens in kept} == {(0, 17, 17)}
    assert len(set(map(frozenset, kept))) == 4


def test_patches_are_dropped_only_in_training():
    images = torch.randn(2, 3, 28, 28)
    dropping, plain = (built_backbone(patch_dropout=fraction).network.backbone for fraction in (0.5, 0))
    assert not torch.allclose(dropping.train()(images), plain.train()(images), atol=1e-3)
    assert torch.equal(dropping.eval()(images), plain.eval()(images))
