import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from hpo.core.hyperparameter import defaults_of
from hpo.training.augment import (
    augment,
    draw_mix,
    flip_turn_and_jitter,
    mix,
    random_resized_crop,
    resized,
)
from hpo.training.hyperparameters import TRAINING, changes_images
from tests.support.sweeps import garments


def test_a_crop_is_a_window_of_the_padded_image_drawn_anew_for_each():
    torch.manual_seed(0)
    image = torch.arange(8 * 8 * 3, dtype=torch.uint8).view(8, 8, 3)
    padded = F.pad(image.permute(2, 0, 1), (1, 1, 1, 1), mode="replicate")
    windows = torch.stack([padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)])
    for kind, expected in [("crop", windows), ("crop_flip", torch.cat([windows, windows.flip(-1)]))]:
        assert torch.equal(augment(image.expand(300, -1, -1, -1), kind).unique(dim=0), expected.unique(dim=0))


def test_shrinking_moves_an_image_and_keeps_all_four_corners():
    torch.manual_seed(0)
    pixels = torch.zeros(200, 32, 32, 4, dtype=torch.uint8)
    for channel, (row, column) in enumerate([(1, 1), (1, 29), (29, 1), (29, 29)]):
        pixels[:, row : row + 2, column : column + 2, channel] = 255
    images = augment(pixels, "shrink")
    assert images.amax(dim=(2, 3)).min() > 128
    assert len(images[:, 0].flatten(1).argmax(dim=1).unique()) > 20


def test_strong_augmentation_stays_in_range_and_leaves_its_input_alone():
    pixels = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8).repeat(20, 1, 1, 1)
    before, images = pixels.clone(), augment(pixels, "strong")
    assert torch.equal(pixels, before)
    assert images.min() >= 0 and images.max() <= 255 and len(images.unique(dim=0)) == 20


@pytest.mark.parametrize("alphas", [{"mixup": 1.0, "cutmix": 0}, {"mixup": 0, "cutmix": 1.0}])
def test_a_labels_weight_equals_its_images_fraction_of_the_pixels(alphas):
    for seed in range(5):
        torch.manual_seed(seed)
        images, own = mix(
            torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).repeat(1, 3, 16, 16), *torch.tensor(draw_mix(16, **alphas))
        )
        assert images.mean(dim=(1, 2, 3)).tolist() == pytest.approx([1 - float(own), float(own)], abs=1e-6)


@pytest.mark.parametrize(
    ("switches", "count"),
    [(["hflip"], 2), (["vflip"], 2), (["hflip", "vflip"], 4), (["rot90"], 4), (["rot90", "hflip"], 8)],
)
def test_flips_and_turns_give_exactly_their_symmetries(switches, count):
    image, config = torch.arange(4).view(1, 1, 2, 2), defaults_of(TRAINING) | dict.fromkeys(switches, True)
    found = flip_turn_and_jitter(image.expand(400, -1, -1, -1), config).unique(dim=0).flatten(1).tolist()
    assert len(found) == count and changes_images(config)
    assert {"hflip": [1, 0, 3, 2], "vflip": [2, 3, 0, 1], "rot90": [1, 3, 0, 2]}[switches[0]] in found


def test_random_resized_crops_reach_the_ends_of_a_wide_picture_and_are_not_squashed():
    ramp = torch.linspace(0, 255, 64).round().to(torch.uint8)
    picture = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64)], dim=-1)  # Its own x and y.
    crops = random_resized_crop(picture.expand(500, -1, -1, -1), torch.full((500,), 2.0), 48, 0.1).float()
    low, high = crops.amin(dim=(1, 2)), crops.amax(dim=(1, 2))
    assert low[:, 0].min() < 5 and high[:, 0].max() > 250
    width, height = ((high - low) / 255).unbind(dim=1)
    uncut = height < 0.95
    assert 0.7 < (2 * width / height)[uncut].min() < 0.8 and 1.25 < (2 * width / height)[uncut].max() < 1.42
    assert 0.08 < (width * height).min() < 0.13


@pytest.mark.parametrize("size", [14, 64])
def test_resizing_is_pillows(size):
    expected = np.asarray(Image.fromarray(picture := garments(8, 1)[0]).resize((size, size), Image.Resampling.BICUBIC))
    assert np.abs(resized(torch.tensor(picture)[None, ..., None], size)[0, ..., 0].int().numpy() - expected).max() <= 1
