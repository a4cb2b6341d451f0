import pytest

from hpo.core.errors import InputError
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.layouts import lines, write
from tests.support.sweeps import Notes, small_sweep


def plan(path, **keys):
    """The classes and the warnings."""
    made = make_plan(*read_sweep(small_sweep(data={"path": str(path), "image_size": 28, **keys}), ()), notes := Notes())
    return made.task.images.classes, notes.warnings


def test_splits_masks_and_joined_labels_are_refused_as_classes_unless_a_key_says_so(tmp_path):
    splits = write(tmp_path / "a", "seg_train/{kind}/{n}.png", "seg_test/{kind}/{n}.png")
    with pytest.raises(InputError, match=r"are seg_test, seg_train\. .*data\.splits\.train=seg_train/<class>/\*\*"):
        plan(splits)
    assert plan(splits, splits={"train": "<class>/**"}) == (["seg_test", "seg_train"], [])
    with pytest.raises(InputError, match="are images, masks"):
        plan(write(tmp_path / "b", "images/{n}.png", masks=["masks/{n}.png"]))
    write(tmp_path / "c", "{n}.png", **{"l.csv": lines("path,label", lambda n, kind: f"{n}.png,fox{'|wet' * (n % 2)}")})
    with pytest.raises(InputError, match="label_separator="):
        plan(tmp_path / "c/l.csv")
    assert plan(tmp_path / "c/l.csv", multi_label=False) == (["fox", "fox|wet"], [])


@pytest.mark.parametrize("added", ["test/{n}.png", "Validation/{kind}/{n}.png", "unlabeled/{n}.png"])
@pytest.mark.parametrize("keys", [{}, {"splits": {"train": "<class>/**"}}], ids=["no keys", "the keys of init"])
def test_a_split_folder_beside_the_classes_is_no_class_unless_it_is_named_as_one(added, keys, tmp_path):
    name = added.partition("/")[0]
    classes, warnings = plan(write(tmp_path, "{kind}/{n}.png", added), **keys)
    assert classes == ["fox", "owl"] and f"'{name}' is the name of a split" in " ".join(warnings)
    assert plan(tmp_path, class_names={name: name}, **keys)[0] == sorted(["fox", "owl", name])


@pytest.mark.parametrize("patterns", [["{kind}/2024/{n}.png"], ["Train/{kind}/{n}.png", "valid/{kind}/{n}.png"]])
def test_the_usual_layouts_get_no_warning(patterns, tmp_path):
    assert plan(write(tmp_path, *patterns)) == (["fox", "owl"], [])
