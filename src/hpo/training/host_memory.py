"""Host memory for large buffers that are needed again and again."""

import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SLACK_BYTES = 2**16
"""Lets a block serve a slightly larger request, such as a state that also has the random generators."""


class HostMemory:
    """Uses a buffer again once nothing refers to it, since new pages take several times as long to fill."""

    def __init__(self) -> None:
        self._free: deque[NDArray[np.uint8]] = deque()

    def allocate(self, size: int, *, pinned: bool) -> Tensor:
        """So many bytes. `pinned` ones are page-locked, so that a CUDA device copies without holding up the host."""
        if pinned:  # torch reuses these itself, once the device has finished with them.
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
        try:
            while len(block := self._free.pop()) < size:
                pass  # Too small, and so given up.
        except IndexError:
            block = np.empty(size + _SLACK_BYTES, np.uint8)
        weakref.finalize(used := block[:size], self._free.append, block)
        return torch.from_numpy(used)
