from collections import Counter

import pytest

from hpo.core.errors import InputError
from hpo.datasets.readers import folders
from hpo.datasets.source import Source
from tests.support.pictures import class_folders


def list_folder(root, **keys):
    return folders.list_folder(root, Source(**keys))


def tally(root, **keys):
    return Counter(f"{entry.split}:{entry.labels[0]}" for entry in list_folder(root, **keys).entries)


def test_a_folder_per_class_with_whatever_is_nested_in_it(tmp_path):
    class_folders(tmp_path, {"cat": 2, "cat/2024": 3, "dog": 1})
    assert tally(tmp_path) == {"train:cat": 5, "train:dog": 1}
    assert list_folder(tmp_path).warnings == []


@pytest.mark.parametrize("names", ["train val test", "Train VALID Test", "TRAINING validation testing"])
def test_split_folders_in_any_spelling(names, tmp_path):
    class_folders(tmp_path, {f"{name}/cat": count for count, name in enumerate(names.split(), 1)})
    assert tally(tmp_path) == {"train:cat": 1, "val:cat": 2, "test:cat": 3}


def test_a_class_may_be_called_train(tmp_path):
    assert tally(class_folders(tmp_path, {"train": 2, "bus": 1})) == {"train:train": 2, "train:bus": 1}


@pytest.mark.parametrize("names", [("train", "test"), ("val/cat", "test/cat")])
def test_splits_are_never_taken_for_classes(names, tmp_path):
    with pytest.raises(InputError, match="divided into splits, but has no training images in class folders"):
        list_folder(class_folders(tmp_path, dict.fromkeys(names, 3)))


def test_a_split_is_a_pattern_or_a_folder_and_must_match_something(tmp_path):
    class_folders(tmp_path, {"a/cat": 2, "b/cat/small": 1, "b/cat/large": 3})
    assert tally(tmp_path, splits={"train": ["a"], "val": ["b/<class>/s*/*"]}) == {"train:cat": 2, "val:cat": 1}
    with pytest.raises(InputError, match=r"matches c/<class>/\*, which data\.splits\.val has"):
        tally(tmp_path, splits={"train": ["a"], "val": ["c/<class>/*"]})


def test_clutter_is_passed_over_in_silence(tmp_path):
    class_folders(tmp_path, {"cat": 1, "dog": 1, "__MACOSX/cat": 1, ".git": 1, "cat/.ipynb_checkpoints": 1})
    for name in ("._0.png", "Thumbs.db", "labels.txt", "README"):
        (tmp_path / "cat" / name).write_text("clutter")
    assert tally(tmp_path) == {"train:cat": 1, "train:dog": 1}
    assert list_folder(tmp_path).warnings == []


def test_pictures_that_are_left_out_are_mentioned(tmp_path):
    class_folders(tmp_path, {"train/cat": 1, "train/empty": 0, "test": 2, "extra/cat": 1})
    (tmp_path / "train/cat/IMG_1.DCM").touch()
    warnings = "\n".join(list_folder(tmp_path).warnings)
    for part in ("extra have no labels", "2 image(s) in", "empty holds no images", "1 .dcm file"):
        assert part in warnings


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = class_folders(tmp_path / "photos", {"cat": 2})
    (root / "dog").symlink_to(class_folders(tmp_path, {"elsewhere": 3}) / "elsewhere")
    (root / "cat/copy.png").symlink_to("0.png")
    for link, target in {"cat/up": "..", "cat/here": ".", "cat/itself": "itself", "everything": "."}.items():
        (root / link).symlink_to(target)
    assert tally(root) == {"train:cat": 3, "train:dog": 3}


def test_one_class_whichever_way_its_accent_is_stored(tmp_path):
    class_folders(tmp_path, {"train/caf\u00e9": 1, "val/cafe\u0301": 1})
    assert tally(tmp_path) == {"train:café": 1, "val:café": 1}


@pytest.mark.parametrize("counts", [{}, {".": 3}, {"cat": 0, "dog": 0}])
def test_a_folder_without_classes_shows_the_layout(counts, tmp_path):
    with pytest.raises(InputError, match=r"no class folders with images .*cat/1\.jpg"):
        list_folder(class_folders(tmp_path, counts))
