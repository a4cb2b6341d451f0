"""Weight averaging, with which one run at a constant learning rate gives a good model at any length.

`torch.optim.swa_utils` is not used. Its `AveragedModel` needs a deep copy of the user's model, and its `update_bn` also
resets the frozen BatchNorm layers of a pretrained backbone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


class WeightAverage:
    """A polynomial-decay average (Shamir and Zhang, 2013), which spans about the last tenth of training."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._trained = {name: weight.detach() for name, weight in network.named_parameters() if weight.requires_grad}
        self.weights = {name: weight.clone() for name, weight in self._trained.items()}

    @staticmethod
    def decay(step: int) -> float:
        """The share of the average that outlasts step `step`, counted from 0."""
        return step / (step + 9)

    def update(self, decay: Tensor) -> None:
        """Takes in the network's weights."""
        averaged, trained = list(self.weights.values()), list(self._trained.values())
        if decay.is_cpu:  # One pass over the memory. On a GPU, it would take a kernel for each tensor.
            torch._foreach_lerp_(averaged, trained, [1 - decay] * len(trained))
        else:
            torch._foreach_sub_(averaged, trained)
            torch._foreach_mul_(averaged, decay)
            torch._foreach_add_(averaged, trained)

    @contextmanager
    def applied(self, forward_pass: Callable[[], None]) -> Iterator[None]:
        """Gives the network the averaged weights until the block ends.

        BatchNorm's running statistics belong to the trained weights, so they are estimated anew, from the images that
        `forward_pass` runs through the network.
        """
        changed = [*self._trained.values(), *self._network.buffers()]
        originals = [tensor.clone() for tensor in changed]
        try:
            torch._foreach_copy_(list(self._trained.values()), list(self.weights.values()))
            self._estimate_batch_norm(forward_pass)
            yield
        finally:
            for tensor, original in zip(changed, originals, strict=True):
                tensor.copy_(original)

    @torch.no_grad()
    def _estimate_batch_norm(self, forward_pass: Callable[[], None]) -> None:
        momenta = {m: m.momentum for m in self._network.modules() if isinstance(m, BatchNorm) and m.training}
        if not momenta:
            return
        self._network.eval()  # Without dropout, as the network will be used.
        for layer in momenta:
            layer.reset_running_stats()
            layer.train().momentum = None  # A plain mean over the batches.
        forward_pass()
        for layer, momentum in momenta.items():
            layer.momentum = momentum
