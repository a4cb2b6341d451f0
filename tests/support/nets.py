"""Builders that misbehave on request. Sweeps name them as `tests.support.nets:faulty`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from experiments.chaos import witness


def faulty(
    image_size, channels, num_classes, lr, evidence: str, fault: str = "none", ballast: int = 0, step_seconds: float = 0
):
    """While a file `gate` lies beside the evidence, training waits once the evidence has as many lines as it says.

    A file `fuse` there counts down the training steps, and the run ends as if killed when it gets to 0.
    """
    network = witness.build(image_size, channels, num_classes, lr, evidence, ballast, step_seconds)
    home = Path(evidence).parent
    if fault == "raises" or (home / "broken").exists():
        raise RuntimeError("the builder is broken")

    if fault == "exits":
        sys.exit("bad config")
    if fault == "allocates":
        torch.empty(2**60, dtype=torch.uint8)

    def is_held_back():
        try:
            lines = (home / "gate").read_text()
        except FileNotFoundError:  # The test may delete the gate at any moment.
            return False
        return not lines or Path(evidence).read_text().count("\n") >= int(lines)  # Empty while it is being written.

    def misbehave(module, inputs, logits):
        if not module.training:
            return logits
        while is_held_back():
            time.sleep(0.05)
        if (fuse := home / "fuse").exists():
            fuse.write_text(str(steps := int(fuse.read_text()) - 1))
            if steps == 0:
                raise GeneratorExit  # Nothing catches this.
        in_second_epoch = module[2].num_batches_tracked > 7
        while fault == "hangs" or (fault == "hangs_later" and in_second_epoch):
            time.sleep(1)
        if fault == "always_dies" or (fault == "dies_once" and in_second_epoch and not (home / "died").exists()):
            (home / ("died" if fault == "dies_once" else "doomed")).touch()
            time.sleep(0.3)  # The first epoch's checkpoint is on its way.
            os.kill(os.getpid(), signal.SIGKILL)
        if in_second_epoch and fault.endswith("_later"):
            if fault == "nan_later":
                return logits * float("nan")
            raise (torch.OutOfMemoryError if fault == "hungry_later" else RuntimeError)("It broke in the second epoch.")
        if fault == "insatiable" or (fault == "hungry" and len(logits) > 5):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return logits * float("nan") if fault == "nan" or (fault == "unstable" and lr > 3e-3) else logits

    network.register_forward_hook(misbehave)
    return network
