"""What a trial does when it runs out of memory: it goes on with less work at a time."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from hpo.host.memory import is_out_of_memory
from hpo.training.optimizer import Optimizer

T = TypeVar("T")


class OutOfMemoryPolicy:
    """Splits a trial's batches and updates as far as its memory demands. What it has split stays split."""

    def __init__(self, optimizer: Optimizer, batch_size: int) -> None:
        self._optimizer = optimizer
        self.micro_batch_size = batch_size
        self._prepares_micro_batches = False
        """Whether even augmenting a whole batch has run out of memory."""

    def retry(self, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """Runs `work`, halving the micro-batch for as long as it runs out of memory. `undo` follows each failure."""
        while True:
            try:
                return work()
            except Exception as error:
                if self.micro_batch_size <= 2 or not is_out_of_memory(error):
                    raise
            self.micro_batch_size = max(2, self.micro_batch_size // 2)
            undo()
            free_memory()

    def gradient(self, rows: Tensor, prepare: Callable[[Tensor], T], backward: Callable[[T], Tensor]) -> Tensor:
        """Leaves a batch's gradient in the network, and returns its loss.

        Args:
            prepare: Loads and augments some of `rows`.
            backward: Adds the gradient of what `prepare` returned, in micro-batches, and returns its share of the loss.
        """
        if not self._prepares_micro_batches:
            try:
                prepared = prepare(rows)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._prepares_micro_batches = True
            else:  # Outside the retries, so that each has the same random augmentation.
                return self.retry(lambda: backward(prepared), self._optimizer.zero_grad)

        def in_parts() -> Tensor:
            return torch.stack([backward(prepare(part)) for part in chunks(rows, self.micro_batch_size)]).sum()

        return self.retry(in_parts, self._optimizer.zero_grad)

    def update(self, step: Callable[[], object]) -> None:
        """Runs the optimizer's `step`. One that runs out of memory goes on where it was, one weight at a time."""
        try:
            step()
            return
        except Exception as error:
            if self._optimizer.updates_singly or not is_out_of_memory(error):
                raise
        self._optimizer.updates_singly = True
        free_memory()
        step()


def free_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def chunks(tensor: Tensor, size: int) -> list[Tensor]:
    """Splits along the first axis. A last chunk of one would break BatchNorm, and joins the one before."""
    return list(tensor.tensor_split(list(range(size, len(tensor) - 1, size))))
