"""A tiny model whose builder makes each worker write down what it trains, apart from any ledger."""

import json
import logging
import os
import time

import torch
from torch import nn

from hpo.training import checkpoint_writer, training_job


class _Recorder(logging.Handler):
    def __init__(self, path: str, lr: float) -> None:
        super().__init__()
        self.path, self.lr = path, lr

    def emit(self, record: logging.LogRecord) -> None:
        _, trial, _, epoch, event = record.getMessage().split()
        entry = {"trial": int(trial), "epoch": json.loads(epoch), "event": event, "lr": self.lr, "pid": os.getpid()}
        with open(self.path, "a") as file:  # noqa: PTH123
            file.write(json.dumps({**entry, "gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}) + "\n")


class _Net(nn.Sequential):
    def __init__(self, inputs: int, classes: int, ballast: int, step_seconds: float) -> None:
        super().__init__(
            nn.Flatten(), nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, classes)
        )
        self.register_buffer("ballast", torch.zeros(ballast, dtype=torch.uint8))
        self.step_seconds = step_seconds

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        time.sleep(self.step_seconds)
        return super().forward(images)


def build(
    image_size: int,
    channels: int,
    num_classes: int,
    lr: float,
    evidence: str,
    ballast: int = 0,
    step_seconds: float = 0,
    snapshot_seconds: float = 0,
) -> nn.Module:
    """`ballast` bytes make checkpoints slow enough to be hit while they are written.

    `snapshot_seconds` replaces the two minutes between snapshots, so that a short epoch has some too.
    """
    if snapshot_seconds:
        checkpoint_writer.SNAPSHOT_SECONDS = snapshot_seconds
    logger = training_job.logger
    logger.handlers, logger.propagate = [_Recorder(evidence, lr)], False
    logger.setLevel(logging.INFO)
    return _Net(channels * image_size**2, num_classes, ballast, step_seconds)
