"""Follows a number on the training device from step to step, without making the device idle."""

from collections import deque

import torch
from torch import Tensor

_CUDA_LAG_STEPS, _STEPS_PER_BLOCKING_READ = 2, 10


class LaggedScalar:
    """Reading a tensor from a GPU waits for all of its queued work, and it then idles until the host sends more.

    On CUDA the copy is only queued, and is read two steps later, when the device has those steps to go on with. That
    also keeps the host from running further ahead, so that its clock still times the steps.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._value: float | None = None
        self._queued: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def read(self, scalar: Tensor) -> float | None:
        """Takes the number after a step. Returns its value at this or a recent step, if one is to be had."""
        self._steps += 1
        if scalar.is_cuda:
            self._queued.append((scalar.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()))
            if len(self._queued) > _CUDA_LAG_STEPS:
                copy, copied = self._queued.popleft()
                copied.synchronize()
                self._value = float(copy)
        elif scalar.is_cpu or self._steps % _STEPS_PER_BLOCKING_READ == 0:
            self._value = float(scalar)
        return self._value
