import os
import subprocess
import sys

import pytest

from hpo.core.errors import InputError
from hpo.datasets.feature_cache import FeatureCache


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("HPO_CACHE", str(tmp_path))
    return tmp_path / "features"


def test_only_whole_records_are_read_back(entries):
    cache = FeatureCache("a", rows=4, row_bytes=3)
    for row, values in enumerate((b"abc", b"\0\0\0", b"xyz")):
        cache.write(row, values)
    with (entries / "a").open("r+b") as file:
        file.seek(3 * 7 - 1)
        file.write(b"\0")
    assert [FeatureCache("a", 4, 3).read(row) for row in range(4)] == [b"abc", b"\0\0\0", None, None]


def test_the_entries_used_longest_ago_make_room_and_one_too_large_stores_nothing(entries, monkeypatch):
    monkeypatch.setenv("HPO_FEATURE_CACHE_GB", "2.5e-6")
    for moment, key in enumerate("abac"):
        FeatureCache(key, rows=10, row_bytes=96)
        os.utime(entries / key, (moment, moment))
    (large := FeatureCache("d", rows=30, row_bytes=96)).write(0, bytes(96))
    assert (sorted(path.name for path in entries.iterdir()), large.read(0)) == (["a", "c"], None)
    monkeypatch.setenv("HPO_FEATURE_CACHE_GB", "lots")
    with pytest.raises(InputError, match="HPO_FEATURE_CACHE_GB is 'lots'"):
        FeatureCache("a", 1, 1)


def test_rows_that_another_process_has_claimed_are_passed_over_until_it_dies():
    script = """if True:
        from hpo.datasets.feature_cache import FeatureCache
        with FeatureCache("a", 6, 1).claim([0, 2], 2):
            print(flush=True)
            input()
    """
    cache = FeatureCache("a", 6, 1)
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with cache.claim(range(6), 3) as claimed:
            assert claimed == [1, 3, 4]
        other.kill()
    with cache.claim(range(6), 3) as claimed:
        assert claimed == [0, 1, 2]
