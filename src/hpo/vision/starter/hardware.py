"""This machine's cores and GPUs, and roughly how fast they run a network. Only a GPU needs torch for that."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

_GPU_EFFICIENCY = 0.2
"""A network's FLOPs per second on a GPU, over those of one large matrix product."""
_MODEST_GPU_FLOPS_PER_SECOND = 5e13
"""Stands in for a GPU that cannot be timed. If it cannot train either, the workers say why."""
_NETWORK_EFFICIENCY = 0.55
"""A network's FLOPs per second and core, over those of one large matrix product on one core."""
_BF16_SPEED_UP = 3
"""Of a ViT's training, on a CPU that has the instructions."""
_CORES_FOR_A_TRIAL = 6
"""Each worker has at least this many. With one core each, most of a small machine would train trials that lose."""
_MATRIX_SIDE, _TIMED_PRODUCTS = 512, 60


@dataclass(frozen=True)
class Hardware:
    workers: int
    cores: int
    """Those of each worker."""
    has_gpu: bool
    flops_per_second: float
    """That of each worker. On a CPU it is that of fp32, in which the test is run."""
    training_speed_up: float = 1

    def describe(self) -> str:
        number, unit = (self.workers, "GPU") if self.has_gpu else (self.workers * self.cores, "CPU core")
        return f"{number} {unit}{'s' * (number > 1)}"


def detect_hardware() -> Hardware:
    from hpo.engine.resources import has_default_gpu, this_machine

    (node,) = this_machine()
    cores = int(node["CPU"])
    if has_default_gpu([node]):
        workers = min(int(node["GPU"]), cores)
        return Hardware(workers, 1, has_gpu=True, flops_per_second=_GPU_EFFICIENCY * _gpu_flops_per_second())
    workers = max(1, cores // _CORES_FOR_A_TRIAL)
    speed = _NETWORK_EFFICIENCY * (cores // workers) * _core_flops_per_second()
    has_bf16 = sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return Hardware(workers, cores // workers, False, speed, training_speed_up=_BF16_SPEED_UP if has_bf16 else 1)


def _gpu_flops_per_second() -> float:
    """Timed in a process of its own, so that this one holds none of the GPU's memory during the sweep."""
    try:
        command = [sys.executable, "-P", "-m", "hpo.devices.timing"]
        return float(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    except (subprocess.SubprocessError, ValueError):
        return _MODEST_GPU_FLOPS_PER_SECOND


def _core_flops_per_second() -> float:
    matrix, seconds = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), dtype=np.float32), []
    with threadpool_limits(1, "blas"):
        for _ in range(_TIMED_PRODUCTS):
            began = time.perf_counter()
            matrix @ matrix
            seconds.append(time.perf_counter() - began)
    return 2 * _MATRIX_SIDE**3 / min(seconds)
