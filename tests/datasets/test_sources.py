from collections import Counter

import pytest

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.loading import load
from hpo.datasets.opening import open_source
from hpo.datasets.sources import detect_and_list, list_sources
from tests.support.layouts import in_splits, lines, write


def listed(folder, **keys):
    return list_sources(open_source(Data(**keys), folder))


def counts(manifest):
    return Counter(f"{entry.split}:{'+'.join(entry.labels)}" for entry in manifest.entries)


def test_further_paths_join_the_first_in_their_own_layouts_with_its_groups_and_class_names(tmp_path):
    write(tmp_path / "old", "train/{kind}/p{n}_a.png", "test/{kind}/q{n}_a.png")
    write(tmp_path / "new", "{kind}/p{n}_b.png")
    write(tmp_path / "table", "r{n}_a.png", **{"labels.csv": lines("file,label", "r{n}_a.png,{kind}")})
    keys = {"groups": ["**/<group>_*"], "class_names": {"fox": "vixen"}}
    data = Data(path=[str(tmp_path / "old"), "new", "table/labels.csv"], **keys)
    manifest = list_sources(source := open_source(data, tmp_path))
    kinds = "vixen", "owl"
    assert counts(manifest) == in_splits("train", kinds=kinds, each=12) | in_splits("test", kinds=kinds)
    assert Counter(entry.group for entry in manifest.entries)["p3"] == 2
    assert len(load(source).labels) == 32


def test_a_further_path_that_needs_keys_says_where_they_go(tmp_path):
    write(tmp_path / "old", "{kind}/{n}.png")
    write(tmp_path / "new", "{kind}/{n}.png", "{kind}/more/{n}.png")
    with pytest.raises(InputError, match=r"does not exist.*\n.*\[FIRST, \{path: "):
        listed(tmp_path, path=["old", "gone"])
    manifest = listed(tmp_path, path=["old", {"path": "new", "splits": {"test": "<class>/more/*"}}])
    assert counts(manifest)["test:fox"] == 4
    with pytest.raises(InputError, match="at two of the places"):
        listed(tmp_path, path=["old", "old/"])
    with pytest.raises(ValueError, match="no key 'image_size'"):
        Data(path=["old", {"path": "new", "image_size": 8}])


def test_detection_completes_the_first_path_and_keeps_the_others(tmp_path):
    write(tmp_path / "old", "{n}.png", **{"labels.csv": lines("file,label", "{n}.png,{kind}")})
    write(tmp_path / "new", "{kind}/{n}.png")
    data, manifest = detect_and_list(Data(path=[str(tmp_path / "old"), str(tmp_path / "new")]), pytest.fail)
    assert data.path == [str(tmp_path / "old/labels.csv"), str(tmp_path / "new")]
    assert counts(manifest) == in_splits("train", each=8) and manifest == list_sources(open_source(data, tmp_path))


@pytest.mark.parametrize(
    "table",
    [
        "path,label,problem\n{root}/fox/0.png,owl,label\n{root}/fox/0.png,fox,duplicate\n{root}/owl/1.png,owl,label\n",
        "\ufeffCorrections\r\n\r\nLabel;Path\r\nOwl ;fox\\0.png\r\n;\r\n",
    ],
    ids=["the audit's", "from a spreadsheet"],
)
def test_relabel_takes_the_rows_that_change_a_label(table, tmp_path):
    write(tmp_path, "photos/{kind}/{n}.png", **{"fixes.csv": table.format(root=tmp_path / "photos")})
    manifest = listed(tmp_path, path="photos", relabel="fixes.csv")
    assert counts(manifest) == {"train:fox": 3, "train:owl": 5}
    assert manifest.warnings == [f"{tmp_path}/fixes.csv changes the labels of 1 image(s)."]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,suggestion\nfox/0.png,owl\n", "needs a header with the columns `path` and `label`"),
        ("path,label,suggestion\nfox/0.png,fox,owl\n", "changes no label"),
        ("path,label\nfox/0.png,\n", "fixes.csv:2: the label is empty"),
        ("path,label\nfox/0.png,owl\nfox/0.png,bat\n", "fixes.csv:3: an earlier row"),
        ("path,label\ncat/0.png,owl\n", "None of the paths"),
    ],
)
def test_corrections_that_would_be_ignored_or_are_unclear_are_refused(table, message, tmp_path):
    write(tmp_path, "photos/{kind}/{n}.png", **{"fixes.csv": table})
    with pytest.raises(InputError, match=message):
        listed(tmp_path, path="photos", relabel="fixes.csv")
