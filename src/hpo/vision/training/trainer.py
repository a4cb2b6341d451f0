"""Trains one network, an epoch at a time."""

import gc
import math
import random
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpo.core.hashing import derive_seed
from hpo.core.trial import Evaluation, Result
from hpo.models.card import ModelAssets, ModelCard
from hpo.vision.data.augment import augment, mix
from hpo.vision.data.batch_loader import BatchLoader
from hpo.vision.network import Normalise, build_network
from hpo.vision.training.device import autocast, compute_dtype
from hpo.vision.training.evaluation import evaluate
from hpo.vision.training.optimizer import Optimizer, lr_factor

T = TypeVar("T")
Targets = list[tuple[Tensor, float]]
"""A batch's labels with their weight in the loss. Mixup and cutmix give two such pairs."""
_GPU_STEPS_PER_LOSS_CHECK = 100
"""Reading the loss makes the host wait for a GPU. A CPU is checked at every step."""


class DivergedError(Exception):
    pass


class Trainer:
    """Trains one trial's network.

    Each epoch's randomness follows from the seed and the epoch's number, so a resume repeats it exactly.
    """

    def __init__(self, card: ModelCard, assets: ModelAssets, loader: BatchLoader, seed: int) -> None:
        self.config, self.loader, self.seed = card.config, loader, seed
        _seed_everything(seed)
        self.network = build_network(card, assets).to(loader.device)
        self.normalise = Normalise(card).to(loader.device)
        self.optimizer = Optimizer(self.network, self.config)
        self.dtype = compute_dtype(self.config["precision"], loader.device)
        self.scaler = torch.amp.GradScaler(loader.device.type, enabled=self.dtype == torch.float16)
        self.micro_batch_size: int = self.config["batch_size"]
        self.class_weights: Tensor | None = None
        if self.config["class_weights"] == "balanced":
            counts = loader.images.counts("train")
            self.class_weights = torch.tensor(counts.mean() / counts, dtype=torch.float32, device=loader.device)

    def run_epoch(self, epoch: int) -> Result:
        """Trains and validates epoch `epoch`, counted from 1."""
        started = time.perf_counter()
        train_loss = self._require_finite(float(self.train_pass(epoch)), "training", epoch)
        trained = time.perf_counter()
        val = self.evaluate("val", self.dtype)
        metrics = {
            "train_loss": train_loss,
            **{f"val_{name}": value for name, value in val.metrics.items()},
            "images_per_second": len(self.loader.images.splits["train"]) / (trained - started),
        }
        self._require_finite(metrics["val_loss"], "validation", epoch)
        return Result(epoch, metrics, seconds=time.perf_counter() - started, finished_at=time.time())

    def train_pass(self, epoch: int) -> Tensor:
        """Trains one epoch without validating, and returns its mean loss."""
        _seed_everything(derive_seed(self.seed, epoch))
        self._enter_training_mode()
        rows = self.loader.rows("train", shuffle=True)
        batches = _chunks(rows, self.config["batch_size"])
        check_every = 1 if self.loader.device.type == "cpu" else _GPU_STEPS_PER_LOSS_CHECK
        total = torch.zeros((), device=self.loader.device)
        for index, batch in enumerate(batches):
            loss = self._retry_if_out_of_memory(partial(self._backward, *self._prepare(batch)))
            self._update(lr_factor(self.config, (epoch - 1) * len(batches) + index, len(batches)))
            total.add_(loss, alpha=len(batch) / len(rows))
            if (index + 1) % check_every == 0:
                self._require_finite(float(total), "training", epoch)
        return total

    def evaluate(self, split: str, dtype: torch.dtype, *, detailed: bool = False) -> Evaluation:
        classifier = nn.Sequential(self.normalise, self.network)
        return self._retry_if_out_of_memory(
            lambda: evaluate(
                classifier, self.loader, split, batch_size=self.micro_batch_size, dtype=dtype, detailed=detailed
            )
        )

    def state(self) -> dict[str, Tensor]:
        parts = {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": {name: torch.tensor(value) for name, value in self.scaler.state_dict().items()},
        }
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

        self.network.load_state_dict(part("network/"))
        self.optimizer.load_state_dict(part("optimizer/"))
        if scaler := part("scaler/"):
            self.scaler.load_state_dict({name: tensor.item() for name, tensor in scaler.items()})

    def _enter_training_mode(self) -> None:
        self.network.train()
        for module in self.network.modules():
            # A frozen BatchNorm keeps its running statistics too.
            if isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.requires_grad:
                module.eval()

    def _prepare(self, rows: Tensor) -> tuple[Tensor, Targets]:
        config = self.config
        pixels, labels = self.loader.batch(rows)
        images = self.normalise(augment(pixels, config["augmentation"]))
        images, own_weight = mix(images, mixup=config["mixup"], cutmix=config["cutmix"])
        return images, [(labels, own_weight)] + ([(labels.roll(1), 1 - own_weight)] if own_weight < 1 else [])

    def _backward(self, images: Tensor, targets: Targets) -> Tensor:
        """Leaves the gradient of the batch's mean loss in the network, and returns that loss."""
        losses, start = [], 0
        for micro_batch in _chunks(images, self.micro_batch_size):
            part = slice(start, start := start + len(micro_batch))
            with autocast(self.loader.device, self.dtype):
                logits = self.network(micro_batch).float()
            loss = sum(self._summed_loss(logits, target[part]) * (weight / len(images)) for target, weight in targets)
            assert isinstance(loss, Tensor)
            self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        classes = len(self.loader.images.classes)
        if logits.shape != (len(labels), classes):
            raise ValueError(f"The model's output has shape {tuple(logits.shape)}, not ({len(labels)}, {classes}).")
        losses = F.cross_entropy(logits, labels, label_smoothing=self.config["label_smoothing"], reduction="none")
        return (losses if self.class_weights is None else losses * self.class_weights[labels]).sum()

    def _update(self, factor: float) -> None:
        optimizer = cast(torch.optim.Optimizer, self.optimizer)
        self.scaler.unscale_(optimizer)
        if self.config["grad_clip"]:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.config["grad_clip"])
        self.scaler.step(optimizer, factor)
        self.optimizer.zero_grad()
        self.scaler.update()

    def _retry_if_out_of_memory(self, work: Callable[[], T]) -> T:
        """Runs `work`, halving the micro-batch for as long as it runs out of memory."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.micro_batch_size <= 2:
                    raise
            self.micro_batch_size = max(2, self.micro_batch_size // 2)
            self.network.zero_grad()
            free_memory()

    def _require_finite(self, loss: float, kind: str, epoch: int) -> float:
        if not math.isfinite(loss):
            raise DivergedError(f"The {kind} loss was {loss} in epoch {epoch}, with lr={self.config['lr']:g}.")
        return loss


def free_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _chunks(tensor: Tensor, size: int) -> list[Tensor]:
    """Splits along the first axis. A last chunk of one would break BatchNorm, and joins the one before."""
    return list(tensor.tensor_split(list(range(size, len(tensor) - 1, size))))


def _seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)  # Users' models may draw from these two.
    np.random.seed(seed)
