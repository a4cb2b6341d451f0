"""Sets a process up for its share of a machine."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def set_up_device(cpus: float, gpus: float) -> torch.device:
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


_NAMED = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _NAMED[precision]
    if has_bf16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type if mixed else "cpu", dtype if mixed else None, enabled=mixed)
