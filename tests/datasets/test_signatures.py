import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from hpo.config.datasets import SAMPLE
from hpo.datasets.duplicates import ImageKeys, connect
from hpo.datasets.loading import load
from hpo.datasets.signatures import find_copies, signatures_of, thumbnail
from hpo.datasets.source import Source
from tests.support.pictures import collages
from tests.support.sweeps import garments


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=50)
    return Image.open(file)


EDITS = {
    "re-encoded": as_jpeg,
    "halved": lambda image: image.resize((42, 42)),
    "stretched": lambda image: image.resize((200, 120)),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "paler": lambda image: ImageEnhance.Color(image).enhance(0.6),
    "all at once": lambda image: as_jpeg(image.point(lambda v: 1.1 * v).rotate(270).resize((64, 64))),
}


def pairs_among(images):
    return set(map(tuple, np.sort(find_copies(signatures_of(np.stack(list(map(thumbnail, images)))))).tolist()))


@pytest.mark.parametrize("originals", [8, 1000], ids=["in one leaf", "in trees"])
def test_each_edit_is_matched_with_its_original_and_with_nothing_else(originals):
    images = collages(originals)
    copies = [edit(image) for edit, image in zip(EDITS.values(), images, strict=False)]
    assert pairs_among([*images, *copies]) == {(row, originals + row) for row in range(len(EDITS))}


def test_forty_versions_of_one_picture_are_all_found():
    first, *others = collages(200)
    versions = [ImageEnhance.Brightness(first).enhance(0.8 + 0.01 * step) for step in range(40)]
    assert pairs_among([*versions, *others]) == {(one, other) for other in range(40) for one in range(other)}


def test_small_images_that_look_alike_do_not_chain():
    keys = ImageKeys.of_array(load(Source(dataset=SAMPLE)).pixels)
    sizes = np.bincount(connect(len(keys.pixels), keys.lookalikes()))
    assert sizes.max() <= 3 and sizes[sizes > 1].sum() < 0.01 * sizes.sum()
    trousers_among_few_others = np.concatenate([garments(label, 40) for label in (1, 5, 8)])
    assert len(find_copies(signatures_of(trousers_among_few_others))) == 0


@pytest.mark.parametrize("per_scene", [15, 150])
def test_the_pictures_of_a_fixed_camera_are_no_copies(per_scene):
    rng = np.random.default_rng(0)
    scenes = np.repeat([thumbnail(image) for image in collages(2)], per_scene, axis=0)
    shots = (scenes + rng.normal(0, 6, scenes.shape)).clip(0, 255).astype(np.uint8)
    assert len(find_copies(signatures_of(shots))) == 0


def test_blank_images_of_different_shades_are_no_copies():
    assert pairs_among([*(Image.new("L", (9, 9), shade) for shade in (0, 90, 255)), *collages(5)]) == set()
