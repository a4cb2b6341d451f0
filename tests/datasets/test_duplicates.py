"""No score is measured on a copy of a training image, or on an image of its group."""

import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from hpo.core.errors import InputError
from hpo.datasets.duplicates import sources_in_names
from hpo.datasets.loading import load
from hpo.datasets.manifest import ManifestEntry
from hpo.datasets.source import Source
from tests.support.pictures import save_collages

HASH = "0123456789abcdef" * 2


def rows_of(root, **source):
    """The rows of `check --csv` by relative path, and the warnings as one text."""
    images = load(Source(path=root, **source))
    folder = root if root.is_dir() else root.parent
    rows = {row["path"].removeprefix(f"{folder}/"): row for row in images.inventory.rows(images.label_of)}
    return rows, " ".join(images.score_warnings)


def parted(rows, key):
    """The values of `key(path)` whose images are in more than one split."""
    splits = defaultdict(set)
    for path, row in rows.items():
        splits[key(path)].add(row["split"])
    return {value for value, found in splits.items() if len(found) > 1}


def test_our_cut_keeps_copies_together_unless_the_splits_are_to_be_kept(tmp_path):
    save_collages(tmp_path, [f"{kind}/{number:02}.png" for kind in "ab" for number in range(30)])
    for file in list(tmp_path.glob("*/*")):
        shutil.copy(file, file.with_name(f"{file.stem}x.png"))
        Image.open(file).rotate(90).resize((60, 60)).save(file.with_name(f"{file.stem}y.jpg"))
    rows, warnings = rows_of(tmp_path)
    assert parted(rows, lambda path: path[:4]) == set() and "180 images have copies" in warnings
    assert {row["split"] for row in rows.values()} == {"train", "val", "test"}
    assert rows["b/07y.jpg"]["group"] == f"{tmp_path}/b/07.png"
    rows, warnings = rows_of(tmp_path, duplicates="keep")
    assert len(parted(rows, lambda path: path[:4])) > 20 and "The scores are too high" in warnings


def test_where_published_splits_leak_the_test_split_stays_whole(tmp_path):
    save_collages(
        tmp_path, [f"{s}/{kind}/{n}.png" for s in ("train", "val", "test") for kind in "ab" for n in range(4)]
    )
    for original, copy in {"test/a/0": "train/a/x", "test/a/1": "val/b/y", "val/a/0": "train/a/z"}.items():
        Image.open(tmp_path / f"{original}.png").save(tmp_path / f"{copy}.jpg")
    shutil.copy(tmp_path / "test/b/0.png", tmp_path / "test/b/twice.png")
    (tmp_path / "train/b/broken.png").touch()
    (tmp_path / "train/b/moving.gif").touch()
    rows, warnings = rows_of(tmp_path, exclude=["train/b/3.png"])
    assert {path: row["split"] for path, row in rows.items() if not path.startswith(row["split"])} == {
        "train/a/x.jpg": "copy of a test image",
        "val/b/y.jpg": "copy of a test image",
        "train/a/z.jpg": "copy of a val image",
        "train/b/3.png": "excluded",
        "train/b/broken.png": "unreadable",
        "train/b/moving.gif": "unread format",
    }
    assert len(rows) == 30
    assert "2 as a copy of a test image, 1 as a copy of a val image" in warnings
    assert "The copies of 1 picture(s) carry different labels, in 2 files" in warnings
    assert "2 of the 9 test images and 1 of the 9 val images have a copy" in rows_of(tmp_path, duplicates="keep")[1]


def test_splits_that_are_all_copies_of_each_other_are_refused_with_the_way_out(tmp_path):
    save_collages(tmp_path, [f"train/{kind}/{number}.png" for kind in "ab" for number in range(5)])
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(InputError, match=r"Every training image of class 'a' is a copy.*data\.splits\.train"):
        rows_of(tmp_path)
    rows, _ = rows_of(tmp_path, splits={"train": ["*/<class>/**"]})
    assert parted(rows, lambda path: path.partition("/")[2]) == set()


def test_augmented_copies_are_known_by_their_names_whatever_their_pixels(tmp_path):
    names = [f"{kind}/{n:02}_jpg.rf.{copy}{HASH[1:]}.jpg" for kind in "ab" for n in range(20) for copy in range(3)]
    rows, _ = rows_of(save_collages(tmp_path, names))
    assert parted(rows, lambda path: path[:4]) == set()
    assert len({row["group"] for row in rows.values()}) == 40


@pytest.mark.parametrize(
    ("one", "other", "are_copies"),
    [
        (f"train/a/7_jpg.rf.{HASH}.jpg", f"test/a/7_jpg.rf.{HASH[::-1]}_jpg.rf.{HASH}.jpg", True),
        ("a/IMG_7.png", f"a/IMG_7_png.rf.{HASH}.jpg", True),
        ("a/7.jpg", "a/a_original_7.jpg_6f1c2a9e-0b7d-4c55-9a41-3e5d8c7b2f10.jpg", True),
        ("train/a/7_aug1.jpg", "test/a/7-Flipped.jpg", True),
        ("a/7.jpg", "a/7_rot90.jpg", True),
        (f"train/a/7_jpg.rf.{HASH}.jpg", f"train/b/7_jpg.rf.{HASH}.jpg", False),
        ("a/black_rot1.jpg", "a/black_rot2.jpg", False),
        ("train/a/7.jpg", "test/a/7.jpg", False),
    ],
)
def test_the_names_that_say_which_original_a_file_has(one, other, are_copies):
    first, second = sources_in_names([ManifestEntry(path, (path.split("/")[-2],)) for path in (one, other)])
    assert (first is not None and first == second) == are_copies


def test_a_lesion_that_a_split_column_divides_leaves_the_training_images(tmp_path):
    save_collages(tmp_path, [f"{number}.png" for number in range(40)])
    lines = (f"{n}.png,{'ab'[n // 2 % 2]},{'val' if n < 16 and n % 2 else 'train'},L{n // 2}" for n in range(40))
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,label,split,lesion_id", *lines]))
    rows, warnings = rows_of(table)
    assert [rows[f"{n}.png"]["split"] for n in range(16)] == ["member of a val group", "val"] * 8
    assert rows["3.png"]["group"] == "L1" and "8 as a member of a val group" in warnings


@pytest.mark.parametrize(
    "keys",
    [
        {"splits": {"train": ["<class>/<group>_*"]}},
        {"groups": ["**/<group>_*"]},
        {"groups": ["notes.csv"], "columns": {"group": "who"}},
    ],
)
def test_a_patient_may_be_named_by_a_pattern_or_by_a_table_beside_class_folders(keys, tmp_path):
    paths = [f"{kind}/p{patient:02}_{view}.png" for kind in "ab" for patient in range(12) for view in range(3)]
    (tmp_path / "notes.csv").write_text("\n".join(["path,who", *(f"{path},{path[2:5]}" for path in paths)]))
    rows, _ = rows_of(save_collages(tmp_path, paths), **keys)
    assert parted(rows, lambda path: path[2:5]) == set() and rows["b/p03_1.png"]["group"] == "p03"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"columns": {"group": "patient"}}, r"data\.columns\.group describes a table.*<group>"),
        ({"label_columns": ["dx"]}, r"data\.columns\.label describes a table"),
        ({"groups": ["**/<group>_*"]}, "gives none of the images"),
        ({"groups": ["patient"]}, "give a table or a pattern"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rows_of(save_collages(tmp_path, [f"{kind}/{n}.png" for kind in "ab" for n in range(4)]), **keys)


def test_a_sweep_that_continues_keeps_the_copies_that_it_found(tmp_path):
    source = Source(path=save_collages(tmp_path, [f"{kind}/{n:02}.png" for kind in "ab" for n in range(20)]))
    pairs = np.arange(40) // 2
    as_another_decoder_saw_it = replace(load(source).inventory.record, copies=pairs, shots=pairs)
    test = load(source, earlier=as_another_decoder_saw_it).splits["test"]
    assert set(test) == set(test ^ 1) != set(load(source).splits["test"])


def cracked(image):
    ImageDraw.Draw(image).line([(10, 30), (22, 38)], fill=(128, 128, 128))
    return image


def recoloured(image):
    luma, blue, red = image.convert("YCbCr").split()
    return Image.merge("YCbCr", (luma, red.point(lambda level: level + 12), blue)).convert("RGB")


@pytest.mark.parametrize("edit", [cracked, ImageOps.mirror, lambda image: image.rotate(180), recoloured])
def test_a_lookalike_with_another_label_is_no_conflict_and_is_trained_on(edit, tmp_path):
    save_collages(
        tmp_path, [f"{s}/{kind}/{n}.png" for s in ("train", "val", "test") for kind in "ab" for n in range(4)]
    )
    edit(Image.open(tmp_path / "test/a/0.png")).save(tmp_path / "train/a/same.png")
    edit(Image.open(tmp_path / "test/a/1.png")).save(tmp_path / "train/b/other.png")
    rows, warnings = rows_of(tmp_path)
    assert (rows["train/a/same.png"]["split"], rows["train/b/other.png"]["split"]) == ("copy of a test image", "train")
    assert rows["train/b/other.png"]["group"] == rows["test/a/1.png"]["group"] != ""
    assert "different labels" not in warnings and "too high" not in warnings
