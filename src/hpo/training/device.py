"""Sets a process up for its share of a machine."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def claim_device(cpus: float, gpus: float) -> torch.device:
    """The GPU is whichever one CUDA_VISIBLE_DEVICES shows. A share of it caps this process's memory."""
    torch.set_num_threads(max(1, int(cpus)))
    if not (gpus and torch.cuda.is_available()):
        _keep_freed_memory()
        return torch.device("cpu")
    if gpus < 1:
        torch.cuda.set_per_process_memory_fraction(gpus)
    return torch.device("cuda", 0)


def _keep_freed_memory() -> None:
    """glibc hands a step's tensors back to the system, and faulting them in again costs up to a sixth of the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
