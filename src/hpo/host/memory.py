"""Recognises that memory has run out, and measures how much a process holds."""

import ctypes
import gc
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

_FAILED_ALLOCATION = re.compile(
    r"can't allocate memory|not enough memory|std::bad_alloc|Cannot allocate memory|MPS backend out of memory"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a GPU ran out. On the host, torch raises a plain RuntimeError."""
    # By name, since any library may be the one that ran out: torch and CuPy both call it OutOfMemoryError.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError | OSError) and bool(_FAILED_ALLOCATION.search(str(error)))


def held_bytes() -> int:
    """This process's resident memory, without the files that it has mapped."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def release_freed_memory() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def count_oom_kills() -> int:
    """How many processes Linux has killed for want of memory, in any cgroup, since it started. Elsewhere it is 0."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
