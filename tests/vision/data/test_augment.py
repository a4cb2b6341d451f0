import pytest
import torch
import torch.nn.functional as F

from hpo.vision.data.augment import augment, mix


def test_a_crop_is_a_window_of_the_padded_image_drawn_anew_for_each():
    torch.manual_seed(0)
    image = torch.arange(8 * 8 * 3, dtype=torch.uint8).view(8, 8, 3)
    padded = F.pad(image.permute(2, 0, 1), (1, 1, 1, 1), mode="replicate")
    windows = torch.stack([padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)])
    for kind, expected in [("crop", windows), ("crop_flip", torch.cat([windows, windows.flip(-1)]))]:
        assert torch.equal(augment(image.expand(300, -1, -1, -1), kind).unique(dim=0), expected.unique(dim=0))


def test_strong_augmentation_stays_in_range_and_leaves_its_input_alone():
    pixels = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8).repeat(20, 1, 1, 1)
    before, images = pixels.clone(), augment(pixels, "strong")
    assert torch.equal(pixels, before)
    assert images.min() >= 0 and images.max() <= 255 and len(images.unique(dim=0)) == 20


@pytest.mark.parametrize("alphas", [{"mixup": 1.0, "cutmix": 0}, {"mixup": 0, "cutmix": 1.0}])
def test_a_labels_weight_equals_its_images_fraction_of_the_pixels(alphas):
    for seed in range(5):
        torch.manual_seed(seed)
        images, own = mix(torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).repeat(1, 3, 16, 16), **alphas)
        assert images.mean(dim=(1, 2, 3)).tolist() == pytest.approx([1 - own, own], abs=1e-6)
