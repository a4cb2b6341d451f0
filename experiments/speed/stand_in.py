"""Stands in for a training step on a GPU, as the host sees it: a thread that does nothing but launch operations."""

import time

import torch
from torch import nn


def step(seconds: float) -> None:
    """Uses this much of the thread's own time. Whatever holds the GIL or its core meanwhile makes it take longer."""
    tensor, end = torch.zeros(8), time.thread_time() + seconds
    while time.thread_time() < end:
        tensor.add_(1)


def build(image_size: int, channels: int, num_classes: int, megabytes: int, step_seconds: float) -> nn.Module:
    """A linear classifier that saves so many megabytes besides, in tensors of one each."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(channels * image_size**2, num_classes))
    for index in range(megabytes):
        network.register_buffer(f"ballast{index}", torch.rand(250_000))
    network.register_forward_pre_hook(lambda module, _: step(step_seconds * module.training))
    return network
