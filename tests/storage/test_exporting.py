import errno
import os
from pathlib import Path

import pytest

from hpo.core.errors import InputError
from hpo.storage.exporting import is_vacant, write_export

EARLIER = {"weights": "old", "onnx": "old", "notes": "mine"}


def write(folder):
    (folder / "code").mkdir()
    for name in ("weights", "code/nets.py"):
        (folder / name).write_text("new")


def content(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.fixture
def destination(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, text in EARLIER.items():
        (folder / name).write_text(text)
    return folder


def test_nothing_is_renamed_across_the_edge_of_the_destination(destination, monkeypatch):
    rename = os.replace

    def within_one_disk(source, target):
        if not all(Path(path).is_relative_to(destination) for path in (source, target)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    monkeypatch.setattr(os, "replace", within_one_disk)
    write_export(destination, write, stale=["onnx"])
    assert content(destination) == {"weights": "new", "code": False, "code/nets.py": "new", "notes": "mine"}


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_rename_leaves_the_earlier_export(destination, monkeypatch, failing, error):
    rename, calls = os.replace, iter(range(99))

    def failing_once(source, target):
        if next(calls) == failing:
            raise error
        rename(source, target)

    monkeypatch.setattr(os, "replace", failing_once)
    with pytest.raises((InputError, KeyboardInterrupt)):
        write_export(destination, write, stale=["onnx"])
    assert content(destination) == EARLIER


def test_a_folder_in_the_way_is_not_deleted(destination):
    (destination / "code/nets.py").mkdir(parents=True)
    with pytest.raises(InputError, match=r"code/nets\.py is a folder"):
        write_export(destination, write, stale=["onnx"])
    assert content(destination) == EARLIER | {"code": False, "code/nets.py": False}


def test_a_new_disk_and_the_remains_of_a_killed_export_count_as_empty(tmp_path):
    for name in ("lost+found", ".export-abc"):
        (tmp_path / name).mkdir()
    assert is_vacant(tmp_path)
    (tmp_path / ".git").mkdir()
    assert not is_vacant(tmp_path)
