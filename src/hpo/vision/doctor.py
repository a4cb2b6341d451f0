"""Trains small models on each of this machine's devices, as a trial would, and compares them with the CPU.

On a CUDA device it also trains them with `cuda_graphs`, and compares that with the device's own eager steps.
"""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from hpo.config.datasets import SAMPLE
from hpo.core.errors import DeviceError
from hpo.core.hyperparameter import defaults_of
from hpo.datasets.image_set import ImageSet
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.devices.check import describe_fault, device_name, find_fault, gpu_device
from hpo.devices.setup import set_up_device
from hpo.engine.resources import this_machine
from hpo.host.cores import usable_cores
from hpo.models.architectures import declarations_of
from hpo.models.card import ModelAssets
from hpo.training.batch_loader import BatchLoader
from hpo.training.gradient_descent import GradientDescent
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.training.learner import train_epoch
from hpo.training.model import Model
from hpo.vision.model_factory import ModelFactory

_MODELS: dict[str, dict[str, Any]] = {"vit": {"dim": 64, "depth": 2}, "resnet": {"width": 8, "layers": [1, 1, 1]}}
_TRAINING_IMAGES, _BATCH_SIZE, _TIMED_SECONDS = 1024, 64, 1.0
TOLERANCE = 0.01
"""The most by which a device's mean loss may differ from its reference, as a fraction. bf16 moves it far less."""


@dataclass(frozen=True)
class Measurement:
    model: str
    precision: str
    cuda_graphs: bool
    loss: float
    """The mean over one epoch. Every device starts from the same weights, and gets the same batches."""
    reference_loss: float
    """The same on the CPU in fp32 or, with `cuda_graphs`, from eager steps on the same device."""
    images_per_second: float

    @property
    def difference(self) -> float:
        return abs(self.loss / self.reference_loss - 1)


@dataclass(frozen=True)
class Diagnosis:
    device: str
    measurements: list[Measurement]
    fault: str | None


def find_devices() -> list[torch.device]:
    """The CPU, and each GPU that a sweep would be given, whether or not torch can see it."""
    count = int(this_machine()[0].get("GPU", 0))
    gpus = [gpu_device()] * count if gpu_device().type == "mps" else [torch.device("cuda", i) for i in range(count)]
    return [torch.device("cpu"), *gpus]


def diagnose(devices: list[torch.device]) -> Iterator[Diagnosis]:
    set_up_device(usable_cores(), gpus=0)
    images = load(Source(dataset=SAMPLE))
    rows = images.splits["train"]
    images = replace(images, splits={**images.splits, "train": rows[:: len(rows) // _TRAINING_IMAGES]})
    cpu_losses = {model: train_epoch(_learner(model, images, torch.device("cpu"), "fp32")) for model in _MODELS}
    for device in devices:
        if fault := find_fault(device):
            yield Diagnosis(str(device), [], fault)
            continue
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                measurements = [_measure(model, images, device, cpu_losses[model]) for model in _MODELS]
                if not all(each.difference <= TOLERANCE for each in measurements):
                    fault = (
                        f"Training on {device} does not agree with the CPU to within {TOLERANCE:.0%}. Try "
                        "`precision: fp32`, another release of torch, or another device."
                    )
                elif device.type == "cuda":
                    captured, fault = check_cuda_graphs(images, device, measurements)
                    measurements += captured
        except Exception as error:
            yield Diagnosis(str(device), [], describe_fault(device, error))
            continue
        name = f"{device} ({device_name(device)})" if device.type == "cuda" else str(device)
        yield Diagnosis(name, measurements, fault)


def check_cuda_graphs(
    images: ImageSet, device: torch.device, eager: list[Measurement]
) -> tuple[list[Measurement], str | None]:
    """Repeats the eager measurements with captured steps, and says what is wrong with those, if anything."""
    advice = f"Leave `cuda_graphs` off on {device}."
    try:
        captured = [_measure(each.model, images, device, each.loss, cuda_graphs=True) for each in eager]
    except DeviceError as error:
        return [], f"{error} {advice}"
    if all(each.difference <= TOLERANCE for each in captured):
        return captured, None
    return captured, f"Captured steps do not agree with eager ones to within {TOLERANCE:.0%}. {advice}"


def _measure(
    model: str, images: ImageSet, device: torch.device, reference_loss: float, *, cuda_graphs: bool = False
) -> Measurement:
    learner = _learner(model, images, device, "auto", cuda_graphs=cuda_graphs)
    loss = train_epoch(learner)  # It also warms the device up.
    began, epochs = time.perf_counter(), 0
    while not epochs or time.perf_counter() - began < _TIMED_SECONDS:
        train_epoch(learner)
        epochs += 1
    speed = epochs * len(images.splits["train"]) / (time.perf_counter() - began)
    precision = str(learner.model.dtype).removeprefix("torch.")
    return Measurement(model, precision, cuda_graphs, loss, reference_loss, speed)


def _learner(
    model: str, images: ImageSet, device: torch.device, precision: str, *, cuda_graphs: bool = False
) -> GradientDescent:
    def refuse(warning: str) -> None:
        raise DeviceError(warning)

    config = defaults_of(TRAINING) | defaults_of(OPTIMIZERS["adamw"]) | defaults_of(declarations_of(model))
    config |= _MODELS[model] | {"model": model, "precision": precision, "batch_size": _BATCH_SIZE}
    # With a warm-up, a graph that had fixed its learning rate would end at another loss.
    config |= {"schedule": "constant", "warmup_epochs": 1, "lr": 6e-3}
    card = ModelFactory(images, ModelAssets()).card(config)
    built = Model(card, ModelAssets(), BatchLoader(images, device), seed=0)
    return GradientDescent(built, cuda_graphs=cuda_graphs, warn=refuse)
