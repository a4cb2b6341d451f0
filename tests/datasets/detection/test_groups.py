import pytest

from hpo.datasets.detection.detection import find_layout
from hpo.vision.starter.images import settings_for_images
from tests.support.layouts import lines, write


def groups_of(root):
    """The set of groups that `init` finds, and its warnings as one text."""
    _, manifest = find_layout(settings_for_images(root, ()).data, (warned := []).append)
    return {entry.group for entry in manifest.entries}, " ".join(warned)


def views(pattern):
    return [pattern.replace("{view}", view) for view in "12"]


@pytest.mark.parametrize(
    ("pattern", "group"),
    [
        ("{kind}/patient_{n}/{view}.png", "patient_{n}"),
        ("{kind}/10{n}/{view}.png", "10{n}"),
        ("{kind}/P0{n}_slice{view}.png", "0{n}"),
        ("{kind}/{kind}_subject-{n}-{view}.png", "{n}"),
        ("{kind}/OAS1_00{n}_MR_{view}.png", "00{n}"),
        ("train/{kind}/case{n}/study1/{view}.png", "case{n}"),
    ],
)
def test_groups_in_paths(pattern, group, tmp_path):
    assert groups_of(write(tmp_path, *views(pattern))) == ({group.format(n=n) for n in range(8)}, "")


@pytest.mark.parametrize(
    "pattern",
    [
        "{kind}/{kind}202{view}/{n}.png",
        "{kind}/IMG_{n}{view}.png",
        "{kind}/{n}{view}_{kind}.png",
        "{kind}1/{kind}1_{n}{view}.png",
    ],
)
def test_years_counters_and_classes_are_no_groups(pattern, tmp_path):
    assert groups_of(write(tmp_path, *views(pattern))) == ({None}, "")


def test_bare_numbers_that_recur_in_published_splits_are_only_pointed_out(tmp_path):
    groups, warnings = groups_of(write(tmp_path, *views("train/{kind}/{n}/{view}.png"), "test/{kind}/{n}/1.png"))
    assert groups == {None} and "--set 'data.groups=" in warnings


@pytest.mark.parametrize("header", ["image,lesion_id", "image,Patient ID"])
def test_a_table_gives_groups_to_images_in_split_folders(header, tmp_path):
    table = lines(header, "a{n},G{n}\nb{n},G{n}")
    write(tmp_path, "train/{kind}/a{n}.png", "test/{kind}/b{n}.png", **{"metadata.csv": table})
    assert groups_of(tmp_path)[0] == {f"G{n}" for n in range(8)}
