import os

import psutil
import pytest

from hpo.core.errors import HpoError
from hpo.engine import cluster


def test_a_start_that_keeps_timing_out_is_retried_and_ends_as_one_line_with_a_log(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "START_SECONDS", 0)
    monkeypatch.setattr(cluster, "_START_ATTEMPTS", 2)
    before, warnings = set(psutil.Process().children()), []
    with pytest.raises(HpoError, match=r"^Ray did not start in 2 attempts.*ray\.log.*less busy\.$"):
        cluster.connected(None, tmp_path, warnings.append).__enter__()
    assert len(warnings) == 1
    assert "The end of gcs_server.out" in (tmp_path / "ray.log").read_text()
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, timeout=60)[1]


def test_the_log_keeps_its_newest_part_within_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "LONGEST_LOG_BYTES", 1000)
    with cluster._output_to(tmp_path / "ray.log"):
        for line in range(2000):
            print(line)
    assert sum(map(os.path.getsize, tmp_path.iterdir())) < 2020
    assert (tmp_path / "ray.log").read_text().endswith("1999\n")
