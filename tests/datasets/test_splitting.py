from dataclasses import replace

import numpy as np
import pytest

from hpo.core.errors import InputError
from hpo.datasets.image_set import ImageSet
from hpo.datasets.source import Annotations, Source
from hpo.datasets.splitting import assign_folds, complete_splits


def split(labels, groups=None, given=None, **source):
    labels = np.array(labels)
    given = {name: np.array(rows) for name, rows in (given or {"train": range(len(labels))}).items()}
    return complete_splits(Annotations(labels, list("abc"[: labels.max() + 1]), given, groups), Source(**source))


def test_each_class_is_cut_in_the_same_shares():
    labels = np.repeat([0, 1, 2], [200, 40, 3])
    splits = split(labels, val_fraction=0.1, test_fraction=0.2)
    counts = {name: np.bincount(labels[rows]).tolist() for name, rows in splits.items()}
    assert counts == {"train": [140, 28, 1], "val": [20, 4, 1], "test": [40, 8, 1]}
    assert sorted(np.concatenate(list(splits.values()))) == list(range(243))


def test_the_seed_decides_the_cut():
    first, again, other = (split([0, 1] * 50, seed=seed)["val"].tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_given_splits_are_kept_even_where_they_lack_a_class():
    splits = split([0, 1] * 10, given={"train": range(18), "test": [18]})
    assert splits["test"].tolist() == [18]
    assert sorted([*splits["train"], *splits["val"]]) == list(range(18))


@pytest.mark.parametrize("seed", range(5))
def test_a_group_stays_in_one_split(seed):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers(0, 3, 600), rng.integers(0, 60, 600)
    splits = split(labels, groups.tolist(), seed=seed)
    assert sum(len(set(groups[rows])) for rows in splits.values()) == len(set(groups))
    assert all(70 <= len(splits[name]) <= 110 for name in ("val", "test"))


def test_a_class_too_small_to_split_is_named():
    with pytest.raises(InputError, match=r"Class 'b' is too small to split: it has 2 image\(s\), and needs 3 for"):
        split([0] * 10 + [1] * 2)
    with pytest.raises(InputError, match=r"Class 'b' .* needs 3 in different groups"):
        split([0] * 10 + [1] * 10, [*range(10), *["one patient"] * 10])


def test_a_class_without_training_images_is_named():
    with pytest.raises(InputError, match="Class 'c' has no training images"):
        split([0, 1] * 5 + [2], given={"train": range(10), "test": [10]})


def test_folds_keep_groups_whole_and_classes_even_and_leave_the_test_split_alone():
    rows = np.arange(130)
    splits = {"train": rows[:90], "val": rows[90:120], "test": rows[120:]}
    images = ImageSet("", None, rows // 3 % 2, splits, ["a", "b"], [], [], "", related=rows // 3)
    images = replace(images, folds=assign_folds(images, 5, seed=0))
    for fold in map(images.validated_on, range(5)):
        train, val = fold.splits["train"], fold.splits["val"]
        assert sorted([*train, *val]) == list(range(120)) and fold.counts("val").tolist() == [12, 12]
        assert not set(train // 3) & set(val // 3)
    with pytest.raises(InputError, match="4 groups, too few"):
        assign_folds(replace(images, related=rows // 30), 5, seed=0)
