from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from hpo.inference.heat_maps import heat_map
from tests.support.backbones import built_backbone
from tests.support.training import after_epoch, learner_of, sample

SIDE = 7


def marked_images():
    """Garments with one bright square somewhere, whose stripes decide the class. Also gives the squares' corners."""
    images, rng = sample(train=640), np.random.default_rng(0)
    pixels = images.pixels[np.arange(len(images.labels))] // 3
    labels, corners = rng.integers(2, size=len(pixels)), SIDE * rng.integers(4, size=(len(pixels), 2))
    stripes = 255 * (np.indices((SIDE, SIDE)) % 2)
    for image, label, (top, left) in zip(pixels, labels, corners, strict=True):
        image[top : top + SIDE, left : left + SIDE, 0] = stripes[label]
    return replace(images, pixels=pixels, labels=labels, classes=["across", "down"]), corners


@pytest.mark.parametrize(
    "settings",
    [{"model": "resnet"}, {"model": "vgg"}, {"model": "vit", "patch_size": 7}, {"model": "vit", "pool": "mean"}],
    ids=str,
)
def test_the_hottest_point_is_in_the_patch_that_decides_the_class(settings):
    images, corners = marked_images()
    learner = learner_of(**settings, images=images, classes=2, lr=1e-2, epochs=4)
    assert [after_epoch(learner) for _ in range(4)][-1]["val_accuracy"] > 0.9
    module, hits = nn.Sequential(learner.model.normalise, learner.model.network).eval(), 0
    for row in images.splits["test"][:20]:
        heat = heat_map(module, torch.from_numpy(images.pixels[row]).permute(2, 0, 1), int(images.labels[row]))
        offsets = np.array(divmod(int(heat.argmax()), 28)) - corners[row]
        hits += bool(((offsets >= -1) & (offsets <= SIDE)).all())
    assert hits >= 18


@pytest.mark.parametrize("kind", ["dinov2", "vit", "test_resnet"])
def test_a_frozen_backbone_has_a_map_and_keeps_no_gradient(kind):
    model = built_backbone(kind, freeze=1, **({"image_size": 56} if kind == "vit" else {}))
    size = model.card.image_size
    heat = heat_map(nn.Sequential(model.normalise, model.network).eval(), 255 * torch.rand(1, size, size), 3)
    assert heat.shape == (size, size) and heat.min() < heat.max() == 1
    assert all(weight.grad is None for weight in model.network.parameters())
