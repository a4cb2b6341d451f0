import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from hpo.vision.shots.alignment import are_same_scene
from tests.support.pictures import collages, shots_of
from tests.support.sweeps import garments

PICTURES = collages(20)


def verdicts(first, second):
    return are_same_scene(
        *(torch.from_numpy(np.stack([np.atleast_3d(each) for each in side])) for side in (first, second))
    )


@pytest.mark.parametrize("pose", [lambda image: image, ImageOps.mirror, lambda image: image.rotate(90)])
def test_turned_crops_in_another_light_are_the_same_scene(pose):
    rng = np.random.default_rng(0)
    first, second = zip(*(shots_of(each, 2, rng) for each in PICTURES), strict=True)
    assert verdicts(first, list(map(pose, second))).sum() >= 19


def test_different_things_in_the_same_places_are_not():
    assert not verdicts(PICTURES[1:], PICTURES[:-1]).any()
    trousers = garments(1, 101)
    assert not verdicts(trousers[1:], trousers[:-1]).any()


def test_parts_with_the_same_stripes_and_another_grain_are_not():
    stripes = 100 + 80 * (np.arange(128) % 40 < 4)
    parts = (stripes + np.random.default_rng(0).normal(0, 4, (9, 128, 128))).astype(np.uint8)
    assert not verdicts(parts[1:], parts[:-1]).any()


@pytest.mark.parametrize("side", [4, 28, 300])
def test_blank_images_prove_nothing(side):
    blank = [Image.new("L", (side, side), level) for level in (0, 0, 255)]
    assert not verdicts(blank[1:], blank[:-1]).any()
