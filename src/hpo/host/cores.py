"""The CPU cores that this process may use. On a shared machine, they are fewer than it has, and others want them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def short_spin() -> dict[str, str]:
    """The environment in which torch's waiting threads soon sleep. It counts only if set before torch is imported.

    By default they spin 300,000 times. Beside one other busy process, that keeps the thread that they wait for off its
    core, and training is many times slower. A user's own choice stands.
    """
    return {} if {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & set(os.environ) else {"GOMP_SPINCOUNT": "2000"}


def usable_cores() -> int:
    """The lowest of the CPU affinity, the cgroups' quotas and a SLURM job's allocation."""
    limits: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    # SLURM binds a job to its cores only where the site has switched that on.
    allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if allocated.isdecimal():
        limits.append(int(allocated))
    return max(1, int(min([*limits, *_cgroup_quotas()])))


def _cgroup_quotas() -> Iterator[float]:
    """In cores. The quota of each ancestor binds too, and a container sees its own cgroup as the root."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            root, files = _CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # Version 1 has a tree for each controller.
            root, files = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # No quota is `max` in version 2, and -1 in version 1.
                quota, period = (int(word) for file in files for word in (root / group / file).read_text().split())
                if quota > 0:
                    yield quota / period
