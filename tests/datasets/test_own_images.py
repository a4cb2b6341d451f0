import os
import shutil

import numpy as np
import pytest
from PIL import Image

from hpo.core.errors import InputError
from hpo.datasets.arrays import SPLITS
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from tests.support.pictures import class_folders, messy_folder


@pytest.fixture
def photos(tmp_path):
    return class_folders(tmp_path / "photos", {"cat": 10, "dog": 10})


def load_watched(path, **source):
    """Also says whether anything was decoded."""
    titles = []
    images = load(Source(path=path, **source), lambda items, total, title: titles.append(title) or items)
    return images, "Decoding images" in titles


def test_a_messy_folder(tmp_path):
    images = load(Source(path=messy_folder(tmp_path / "photos")))
    assert images.classes == ["007", "NA bag", "sandále"]
    assert [images.counts(split).tolist() for split in SPLITS] == [[27, 27, 27], [8, 8, 0], [13, 13, 13]]
    assert (images.image_size, images.channels) == (32, 3)
    (corrupt,), (unscored,) = images.warnings, images.score_warnings
    assert "cut short.jpg cannot be read" in corrupt
    assert unscored == "The val split has no image of 1 class(es), so the search overlooks them: 'sandále'."


def test_pixels_and_labels_stay_in_step_around_unreadable_files(photos):
    (photos / "cat/3.png").write_bytes(b"")
    (photos / "cat/gone.png").symlink_to("nowhere.png")
    for images, _ in (load_watched(photos), load_watched(photos)):
        assert len(images.warnings) == 2
        for label, name in enumerate(images.classes):
            files = [file for file in sorted((photos / name).iterdir()) if file.exists() and file.stat().st_size]
            found = images.pixels[np.flatnonzero(images.labels == label)][..., 0]
            assert np.array_equal(found, [np.asarray(Image.open(file)) for file in files])


def test_images_are_decoded_once_whatever_the_split(photos):
    assert [load_watched(photos, seed=seed)[1] for seed in (0, 0, 1)] == [True, False, False]
    assert load_watched(photos, image_size=16)[1]


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(photos):
    file = photos / "cat/plain.bmp"
    Image.new("L", (28, 28), 10).save(file)
    before, status = load(Source(path=photos)), file.stat()
    Image.new("L", (28, 28), 20).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load(Source(path=photos))
    assert [images.pixels[np.array([10])].max() for images in (before, after)] == [10, 20]
    assert before.fingerprint != after.fingerprint


def test_a_copy_and_a_shuffled_table_are_the_same_data(photos, tmp_path):
    rows = [f"{name}\\{number}.png;{name}" for number in range(10) for name in ("dog", "cat")]
    (photos / "labels.csv").write_text("\n".join(["Path;Label", *rows]))
    places = (photos, shutil.copytree(photos, tmp_path / "copy"), photos / "labels.csv")
    assert len({load(Source(path=place)).fingerprint for place in places}) == 1


def test_a_table_keeps_each_patient_in_one_split(photos):
    rows = [f"{photos}/{name}/{number}.png,{name},p{number}" for name in ("cat", "dog") for number in range(10)]
    (table := photos.parent / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    for rows in load(Source(path=table)).splits.values():
        assert set(rows[rows < 10]) == set(rows[rows >= 10] - 10) != set()


@pytest.mark.parametrize("names", [("Cat", "cat"), ("1", "1.0"), ("big cat", "bigcat")])
def test_classes_that_look_like_one_are_pointed_out(names, tmp_path):
    (warning,) = load(Source(path=class_folders(tmp_path, dict.fromkeys(names, 3)))).warnings
    assert "'{}' and '{}' count as two classes".format(*names) in warning


def test_normalisation_comes_from_the_training_split(photos):
    images = load(Source(path=photos))
    train = images.pixels[images.splits["train"]] / 255
    assert (*images.mean, *images.std) == pytest.approx((train.mean(), train.std()), abs=1e-4)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"cat": 5}, r"only one class, 'cat'\. A classifier needs images of at least two classes\.$"),
        ({"pets/cat": 5, "pets/dog": 5}, r"If the class folders are inside .*pets, name that folder"),
        ({"cat": 5, "dog": 2}, "Class 'dog' is too small to split"),
        ({}, "does not exist"),
    ],
)
def test_unusable_folders_name_the_cause(counts, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(Source(path=class_folders(tmp_path / "photos", counts)))


def test_a_table_whose_files_are_elsewhere_says_where_it_looked(tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(8)))
    with pytest.raises(InputError, match=f"8 row.* no image in {tmp_path}, such as '0.png'.* own folder"):
        load(Source(path=tmp_path / "labels.csv"))


@pytest.fixture
def spectrograms(tmp_path):
    """160 by 32 px, and white only at one end."""
    for number in range(12):
        (folder := tmp_path / "sounds" / ("early", "late")[number % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.new("L", (160, 32), number + 1)
        picture.paste(255, (140, 0, 160, 32) if number % 2 else (0, 0, 20, 32))
        picture.save(folder / f"{number}.png")
    return tmp_path / "sounds"


@pytest.mark.parametrize(("resize", "size", "top_left"), [({}, 64, 255), ({"resize": "pad"}, 160, 0)])
def test_the_default_and_pad_keep_the_whole_image(resize, size, top_left, spectrograms):
    images = load(Source(path=spectrograms, **resize))
    (early,) = images.pixels[np.array([0])][..., 0]
    assert (images.image_size, early[0, 0], early[size // 2, 0], early[size // 2, -1]) == (size, top_left, 255, 1)
    assert images.fingerprint != load(Source(path=spectrograms, image_size=size, resize="crop")).fingerprint


def test_one_decoding_serves_every_trial_size_and_random_crops_of_the_whole_picture(spectrograms):
    images, _ = load_watched(spectrograms, resize="crop", keep_uncropped=True, largest_trial_size=16)
    assert not load_watched(spectrograms, resize="crop", keep_uncropped=True, largest_trial_size=128)[1]
    row = np.array([7])
    assert (images.pixels[row].max() < 20, images.uncropped.pixels[row].max(), images.uncropped.aspect_ratios[7]) == (
        True,
        255,
        5,
    )
