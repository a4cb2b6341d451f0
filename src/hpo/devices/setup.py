"""Chooses the device and the precision that a worker trains with, and limits its threads and GPU memory."""

import ctypes
import platform

import torch

from hpo.devices.check import find_fault, trial_device

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Option numbers for glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def set_up_device(cpus: float, gpus: float) -> torch.device:
    """Limits this process to a trial's Ray resources, and returns the device to train on.

    The GPU is the first in CUDA_VISIBLE_DEVICES, or a Mac's. With `gpus` below 1, only that fraction of its memory may
    be used. Raises a DeviceError if a training step fails there.
    """
    torch.set_num_threads(max(1, int(cpus)))
    device = trial_device(gpus)
    if device.type == "cpu":
        _keep_freed_memory()
    elif gpus < 1:
        torch.get_device_module(device).set_per_process_memory_fraction(gpus)
    return device


def best_device() -> torch.device:
    """The first CUDA GPU if torch works on it, else the CPU. A Mac's GPU is used only on request."""
    gpu = torch.device("cuda", 0)
    return gpu if torch.cuda.is_available() and find_fault(gpu) is None else torch.device("cpu")


def _keep_freed_memory() -> None:
    """Makes glibc's malloc keep freed memory for reuse.

    By default it returns each training step's tensors to the operating system, and the page faults that follow
    take up to a sixth of the next step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def has_bf16(device: torch.device) -> bool:
    """Whether the device supports bf16 in hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype for the `precision` setting. `auto` picks bf16, else fp16 on a GPU with tensor cores, else fp32."""
    if precision != "auto":
        return _DTYPES[precision]
    if has_bf16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """A mixed-precision context for `dtype`, which is disabled for fp32."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type if mixed else "cpu", dtype if mixed else None, enabled=mixed)
