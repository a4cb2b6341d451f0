import errno
import os

import pytest

from hpo.core.errors import InputError
from hpo.storage.folder import LEDGER, find_sweep, hold, is_held


def test_one_holder_at_a_time_and_each_folder_has_its_own(tmp_path):
    with hold(tmp_path / "a"), hold(tmp_path / "b"):
        assert is_held(tmp_path / "a")
        with pytest.raises(InputError, match="already being run by process"), hold(tmp_path / "a"):
            pass
    assert not is_held(tmp_path / "a")


def test_a_sweep_is_found_by_folder_or_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HPO_OUTPUT", str(tmp_path))
    (tmp_path / "resnet").mkdir()
    (tmp_path / "resnet" / LEDGER).touch()
    assert find_sweep("resnet") == find_sweep(tmp_path / "resnet") == tmp_path / "resnet"
    with pytest.raises(InputError, match="Did you mean 'resnet'"):
        find_sweep("resnt")


def test_an_output_that_cannot_be_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Choose another --output"), hold(tmp_path / "file" / "sweep"):
        pass


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(InputError, match=r"has no file locks.*--output"), hold(tmp_path):
        pass
