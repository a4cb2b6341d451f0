"""Stand-ins for hardware that the tests' machine lacks."""

import os
from contextlib import contextmanager

import pytest
import torch

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA fails")


@contextmanager
def one_core():
    """As under `taskset`."""
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("needs CPU affinity")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def nvidia_smi(folder, *lines):
    """A PATH on which `nvidia-smi` prints these lines."""
    (script := folder / "nvidia-smi").write_text("\n".join(["#!/bin/sh", *(f'echo "{line}"' for line in lines)]))
    script.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
