"""What a trial does when it runs out of memory: it goes on with fewer images at a time."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from hpo.host.memory import is_out_of_memory

T = TypeVar("T")


@dataclass
class BatchLimit:
    """The most images that go through the network at once. It never grows again."""

    size: int

    def retry(self, work: Callable[[], T], may_repeat: Callable[[], bool] = lambda: True) -> T:
        """Runs `work`, and halves `size` for as long as it runs out of memory and may be repeated."""
        while True:
            try:
                return work()
            except Exception as error:
                if self.size <= 2 or not (is_out_of_memory(error) and may_repeat()):
                    raise
            self.size = max(2, self.size // 2)
            free_memory()


def free_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def chunks(tensor: Tensor, size: int) -> list[Tensor]:
    """Splits along the first axis. A last chunk of one would break BatchNorm, and joins the one before."""
    return list(tensor.tensor_split(list(range(size, len(tensor) - 1, size))))
