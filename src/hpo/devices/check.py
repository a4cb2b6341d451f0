"""Proves that torch can train on a device, by taking one training step on it."""

import os
import platform
import socket

import torch
import torch.nn.functional as F
from torch import nn

from hpo.core.errors import DeviceError
from hpo.devices.nvidia import remedy


def gpu_device() -> torch.device:
    """The first GPU that this process can see, whether or not it works."""
    return torch.device("mps") if platform.system() == "Darwin" else torch.device("cuda", 0)


def trial_device(gpus: float) -> torch.device:
    """The device of a worker to which Ray has given so many GPUs. Raises a DeviceError if it cannot train there."""
    device = gpu_device() if gpus and os.environ.get("HPO_LOGICAL_GPUS") != "1" else torch.device("cpu")
    if fault := find_fault(device):
        instead = "\nTo train on the CPUs instead, set resources.gpus_per_trial to 0." if gpus else ""
        raise DeviceError(f"On {socket.gethostname()}, {fault}{instead}")
    return device


def find_fault(device: torch.device) -> str | None:
    """None if a training step works on the device, else torch's reason and the remedy.

    `torch.cuda.is_available` is not enough: it is also true of a card for which the build has no kernels.
    """
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            _train_one_step(device)
    except Exception as error:
        return describe_fault(device, error)
    return None


def describe_fault(device: torch.device, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0] or repr(error)
    fault = f"torch {torch.__version__} cannot train on {device}: {reason}"
    if device.type == "mps":
        return f"{fault}\nMPS needs Apple Silicon, a recent macOS, and a Python that is built for arm64."
    return f"{fault}\n{remedy(torch.version.cuda)}" if device.type == "cuda" and not torch.version.hip else fault


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _train_one_step(device: torch.device) -> None:
    """On a GPU, this calls cuDNN, cuBLAS and torch's own kernels, any of which may be the one that fails."""
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))
    network.to(device)
    images, labels = torch.rand(4, 3, 8, 8).to(device), torch.arange(4).to(device)
    before = F.cross_entropy(network(images), labels)
    gradients = torch.autograd.grad(before, list(network.parameters()))
    with torch.no_grad():
        for weight, gradient in zip(network.parameters(), gradients, strict=True):
            weight.sub_(gradient, alpha=0.005)
        after = F.cross_entropy(network(images), labels)
    if not after.item() < before.item():
        raise ArithmeticError(f"A step that must lower the loss took it from {before.item():g} to {after.item():g}.")
