import os

import pytest

from hpo.host import cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """16 cores, and cgroups that are made of the given files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)

    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cores.usable_cores()

    return with_files


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"own": "0::/", "cpu.max": "max 100000"}, 16),
        ({"own": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"own": "0::/", "cpu.max": "6400000 100000"}, 16),
        ({"own": "0::/job/step", "job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ({"own": "3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/", **version_1("job", 300000), **version_1(".", -1)}, 3),
        ({"own": "2:cpu,cpuacct:/docker/as-the-host-names-it", **version_1(".", 600000)}, 6),
    ],
)
def test_the_lowest_quota_of_the_cgroup_and_its_ancestors_binds(machine, files, expected):
    assert machine(files) == expected


def test_a_slurm_job_gets_its_allocation_also_where_it_is_not_bound_to_it(machine, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    assert machine({}) == 8
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert machine({}) == 4
