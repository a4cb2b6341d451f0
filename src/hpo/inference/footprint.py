"""The size of an ONNX file, and its time for one image on one core.

Run as a module with a file, it prints that time in milliseconds.
"""

import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from hpo.config.settings import Limits
from hpo.core.errors import HpoError
from hpo.inference.onnx_file import open_session

_FEWEST_PASSES, _TIMED_SECONDS = 5, 0.3


@dataclass(frozen=True)
class Footprint:
    """The fields are a trial's measurements of the same names."""

    size_mb: float
    latency_ms: float
    int8: bool

    @classmethod
    def of(cls, file: Path, *, int8: bool) -> "Footprint":
        """Takes the time in a process of its own session, which wakes the workers again even if this one is killed."""
        command = [sys.executable, "-P", "-m", __name__, str(file)]
        done = subprocess.run(command, capture_output=True, text=True, start_new_session=True, check=False)
        if done.returncode:
            raise HpoError(f"ONNX Runtime cannot run this model: {done.stderr.strip().splitlines()[-1:]}")
        size = sum(each.stat().st_size for each in file.parent.glob(f"{file.name}*"))  # Over 2 GB, there are two.
        return cls(size / 1e6, float(f"{float(done.stdout):.3g}"), int8)

    def meets(self, limits: Limits) -> bool:
        return self.size_mb <= (limits.size or np.inf) and self.latency_ms <= (limits.latency or np.inf)

    def __str__(self) -> str:
        return f"{self.size_mb:.3g} MB and {self.latency_ms:.3g} ms{' in int8' * self.int8}"


def _latency_ms(file: Path) -> float:
    """The median, while the workers and the MLflow mirror of the parent's sweep are suspended."""
    session = open_session(file, threads=1)
    shape = 1, *session.get_inputs()[0].shape[1:]
    inputs = {"pixels": np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)}
    session.run(None, inputs)
    seconds: list[float] = []
    with ExitStack() as suspended:
        for process in psutil.Process(psutil.Process().ppid()).children(recursive=True):
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if command.startswith("ray::") or "-m hpo.sweep.mirror" in command:
                    suspended.callback(_resume, process)
                    process.suspend()
        while len(seconds) < _FEWEST_PASSES or sum(seconds) < _TIMED_SECONDS:
            began = time.perf_counter()
            session.run(None, inputs)
            seconds.append(time.perf_counter() - began)
    return 1000 * median(seconds)


def _resume(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.resume()


if __name__ == "__main__":
    print(_latency_ms(Path(sys.argv[1])))
