"""Trains one network, a step at a time."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from hpo.core.hashing import derive_seed
from hpo.core.trial import AUTO, MICRO_BATCH_SIZE, Evaluation, Result
from hpo.devices.backend_flags import cudnn_tuning
from hpo.devices.setup import autocast, compute_dtype
from hpo.inference.resizing import resized
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.losses import balanced_weights, image_losses
from hpo.models.network import Normalise, build_network
from hpo.training.augment import augment, flip_turn_and_jitter, mix, random_resized_crop
from hpo.training.averaging import WeightAverage
from hpo.training.batch_loader import BatchLoader
from hpo.training.compilation import Compile, Forward
from hpo.training.evaluation import IsEnough, evaluate, evaluation_order, validation_result
from hpo.training.lagged_scalar import LaggedScalar
from hpo.training.optimizer import Optimizer, lr_factor
from hpo.training.out_of_memory import OutOfMemoryPolicy, chunks
from hpo.training.random_state import get_random_state, seed_everything, set_random_state

Targets = list[tuple[Tensor, float]]
"""A batch's labels with their weight in the loss. Mixup and cutmix give two such pairs."""
_BATCH_NORM_IMAGES = 1024
_CHECKED_BATCHES = 3
"""A CUDA graph is warmed up on the first, recorded on the second and replayed on the third."""


class DivergedError(Exception):
    pass


class Trainer:
    """Trains one trial's network.

    Each epoch's order of images and its randomness follow from the seed and the epoch's number. A state from inside
    an epoch also holds the generators, so a resume from any step repeats an uninterrupted run exactly.
    """

    single_pass = False
    """Whether the trial is complete after one epoch."""
    fitting_seconds = 0.0
    """The time that the last result took before its validation could begin."""
    recent_loss: float | None
    """`loss` as of a recent step. Reading it waits for nothing."""
    _lagged_loss: LaggedScalar

    def __init__(self, card: ModelCard, assets: ModelAssets, loader: BatchLoader, seed: int) -> None:
        self.card, self.config, self.loader, self.seed = card, card.config, loader, seed
        self.heartbeat: Callable[[], None] = lambda: None
        """Called during a step that may take long."""
        seed_everything(seed)
        self.network = build_network(card, assets).to(loader.device)
        self._training_forward: Forward = self.network
        self.normalise = Normalise(card).to(loader.device)
        self.optimizer = Optimizer(self.network, self.config)
        self.dtype = compute_dtype(self.config["precision"], loader.device)
        self.scaler = torch.amp.GradScaler(loader.device.type, enabled=self.dtype == torch.float16)
        self._memory = OutOfMemoryPolicy(self.optimizer, self.config["batch_size"])
        self.class_weights: Tensor | None = None
        if self.config["class_weights"] == "balanced":
            self.class_weights = balanced_weights(loader.images).to(loader.device)
        averages = self.config["weight_averaging"]
        averages = self.config["epochs"] == AUTO if averages is None else averages
        self.average = WeightAverage(self.network) if averages else None
        self.steps_per_epoch = len(chunks(loader.rows("train"), self.config["batch_size"]))
        self.step = 0
        """The steps taken so far, over all epochs."""
        self._started: float | None = None
        self._batches: list[Tensor] = []
        self._restored_random_state: dict[str, Tensor] = {}
        self._begin_next_result()

    @property
    def epoch(self) -> float:
        """The epochs trained so far. Between two epochs it is an int."""
        whole, steps = divmod(self.step, self.steps_per_epoch)
        return self.step / self.steps_per_epoch if steps else whole

    @property
    def micro_batch_size(self) -> int:
        return self._memory.micro_batch_size

    @property
    def seconds(self) -> float:
        """Training time since the last result."""
        return self._earlier_seconds + (0 if self._started is None else time.perf_counter() - self._started)

    @property
    def loss(self) -> float:
        """The mean training loss since the last result. Reading it waits for a GPU."""
        return float(self._loss_sum) * (len(self.loader.images.splits["train"]) / self.images)

    @property
    def wants_a_result(self) -> bool:
        """Whether to validate now, whatever the scheduler asks for."""
        return False

    @property
    def frozen_seconds(self) -> float:
        """The time so far that went into filling the feature cache, which later steps and validations are spared."""
        return 0.0

    def estimate_frozen_seconds(self, split: str, images: float) -> float:
        """The time that evaluating so many images takes in the part of the network whose output is cached."""
        return 0.0

    def compile(self, compiler: Compile) -> None:
        """Trains with the forward pass that `compiler` makes of the network, some full batches and the dtype.

        It draws random numbers, so it must precede the first step.
        """
        rows, size = self.loader.rows("train"), self.config["batch_size"]
        batches = (self.inputs(chunks(rows.roll(-index * size), size)[0]) for index in range(_CHECKED_BATCHES))
        self._enter_training_mode()
        with cudnn_tuning(True):
            self._training_forward = compiler(self.network, batches, self.dtype)

    def set_up(self) -> Iterator[None]:
        """Does what has to precede a job's first step. It yields wherever the job may give up."""
        yield from ()

    def inputs(self, rows: Tensor) -> Tensor:
        """The network's input for these images, without augmentation."""
        images: Tensor = self.normalise(augment(resized(self.loader.batch(rows)[0], self.card.image_size), "none"))
        return images

    def run_epoch(self, epoch: int) -> Result:
        """Trains and validates epoch `epoch`, counted from 1."""
        self.train_pass(epoch)
        with self.validation() as validate:
            return validate(None, False, None)

    def train_pass(self, epoch: int) -> Tensor:
        """Trains one epoch without validating, and returns its mean loss."""
        self.step = (epoch - 1) * self.steps_per_epoch
        self._begin_next_result()
        for _ in range(self.steps_per_epoch):
            self.train_step()
        return self._loss_sum

    def train_step(self) -> None:
        if follows_a_pause := self._started is None:
            self._started = time.perf_counter()
            self._enter_training_mode()
        finished_epochs, index = divmod(self.step, self.steps_per_epoch)
        if index == 0 or not self._batches:
            seed_everything(derive_seed(self.seed, finished_epochs + 1))
            self._batches = chunks(self.loader.rows("train", shuffle=True), self.config["batch_size"])
            if index:
                set_random_state(self._restored_random_state, self.loader.device)
        if index == 0 or follows_a_pause:
            self.loader.expect(self._batches[index:], uncropped=self.config["crop_scale"] < 1)
        batch = self._batches[index]
        loss = self._gradient(batch)
        self._update(lr_factor(self.config, self.step, self.steps_per_epoch))
        self.step += 1
        self.images += len(batch)
        train_images = len(self.loader.images.splits["train"])
        self._loss_sum.add_(loss, alpha=len(batch) / train_images)
        if self.average:
            self.average.update(self.step)
        if (recent_loss := self._lagged_loss.read(self._loss_sum * (train_images / self.images))) is not None:
            self.recent_loss = self._require_finite(recent_loss, "training")

    @contextmanager
    def validation(self) -> Iterator[Callable[[IsEnough | None, bool, str | None], Result]]:
        """Yields a function that validates, and takes `evaluate`'s `is_enough` and `shuffle`, and the sweep's metric.

        Inside the block, `network` has the weights that are scored, which may be the averaged ones. Afterwards training
        goes on as if there had been no validation, and `card` has the thresholds that it chose, if any.
        """
        train_loss = self._require_finite(self.loss, "training")  # Waits for a GPU, so it precedes the timing.
        training_seconds, started = self.seconds, time.perf_counter()

        def validate(is_enough: IsEnough | None, shuffle: bool, metric: str | None) -> Result:
            val = Evaluation({}, samples=0)
            if len(self.loader.images.splits["val"]):
                val = self.evaluate("val", self.dtype, is_enough=is_enough, shuffle=shuffle)
                self._require_finite(val.metrics["loss"], "validation")
                self.card = replace(self.card, thresholds=val.details.get("thresholds"))
            result = validation_result(val, metric)
            metrics = {
                "train_loss": train_loss,
                **result.metrics,
                "images_per_second": self.images / training_seconds,
                **(
                    {MICRO_BATCH_SIZE: self.micro_batch_size}
                    if self.micro_batch_size < self.config["batch_size"]
                    else {}
                ),
            }
            seconds = time.perf_counter() - started
            return replace(
                result,
                epoch=self.epoch,
                metrics=metrics,
                seconds=training_seconds + seconds,
                validation_seconds=seconds,
            )

        random_state = get_random_state(self.loader.device)
        with self.average.applied(self._batch_norm_pass) if self.average else nullcontext():
            yield validate
        set_random_state(random_state, self.loader.device)
        self._begin_next_result()

    def evaluate(
        self,
        split: str,
        dtype: torch.dtype,
        *,
        detailed: bool = False,
        is_enough: IsEnough | None = None,
        shuffle: bool = False,
    ) -> Evaluation:
        self.network.eval()
        self.loader.expect(evaluation_order(self.loader, split, shuffle=shuffle).split(self.micro_batch_size))
        predict = partial(self._predict, split=split)
        thresholds = None if split == "val" else self.card.thresholds
        run = partial(evaluate, predict, self.loader, split, dtype=dtype, is_enough=is_enough, shuffle=shuffle)
        return self._memory.retry(
            lambda: run(batch_size=self.micro_batch_size, detailed=detailed, thresholds=thresholds)
        )

    def weights(self) -> dict[str, Tensor]:
        """The tensors of a weights file."""
        return self.network.state_dict()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(weights)

    def state(self) -> dict[str, Tensor]:
        parts = {
            "network": self._network_state(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": {name: torch.tensor(value) for name, value in self.scaler.state_dict().items()},
            "average": self.average.weights if self.average else {},
            "random": get_random_state(self.loader.device) if self.step % self.steps_per_epoch else {},
            "progress": {
                "step": torch.tensor(self.step),
                "images": torch.tensor(self.images),
                "seconds": torch.tensor(self.seconds),
                "loss_sum": self._loss_sum,
                "micro_batch_size": torch.tensor(self.micro_batch_size),
            },
        }
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """A state of format 1 does not say how far training had come. Set `step` before restoring one."""

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

        self.load_weights(part("network/"))
        self.optimizer.load_state_dict(part("optimizer/"))
        if scaler := part("scaler/"):
            self.scaler.load_state_dict({name: tensor.item() for name, tensor in scaler.items()})
        if self.average:
            self.average.load(part("average/"))
        self._batches, self._restored_random_state = [], part("random/")
        self._begin_next_result()
        if progress := part("progress/"):
            self.step, self.images = int(progress["step"]), int(progress["images"])
            self._earlier_seconds = float(progress["seconds"])
            self._loss_sum.copy_(progress["loss_sum"])
            self._memory.micro_batch_size = int(progress.get("micro_batch_size", self.micro_batch_size))

    def _network_state(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def _forward(self, inputs: Tensor) -> Tensor:
        """The logits for what `_prepare` returned."""
        return self._training_forward(inputs)

    def _predict(self, rows: Tensor, split: str) -> Tensor:
        logits: Tensor = self.network(self.inputs(rows))
        return logits

    def _begin_next_result(self) -> None:
        self.images = 0
        """The images trained on since the last result."""
        self._loss_sum = torch.zeros((), device=self.loader.device)
        """The batches' losses since then, each weighted by its share of an epoch."""
        self.recent_loss, self._lagged_loss = None, LaggedScalar()
        self._earlier_seconds = 0.0
        self._started = None

    def _batch_norm_pass(self) -> None:
        """Runs the network on some training images: up to 1,024, and an eighth of those since the last result."""
        count = min(_BATCH_NORM_IMAGES, max(self.config["batch_size"], self.images // 8))
        rows = torch.cat(self._batches[: math.ceil(count / self.config["batch_size"])])[:count]
        self.loader.expect(batches := chunks(rows, self.micro_batch_size))
        for batch in batches:
            with autocast(self.loader.device, self.dtype):
                self._predict(batch, "train")

    def _enter_training_mode(self) -> None:
        self.network.train()
        for module in self.network.modules():
            # A frozen BatchNorm keeps its running statistics too.
            if isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.requires_grad:
                module.eval()

    def _prepare(self, rows: Tensor) -> tuple[Tensor, Targets]:
        config, size, labels = self.config, self.card.image_size, self.loader.labels_of(rows)
        if config["crop_scale"] < 1:
            pixels = random_resized_crop(*self.loader.uncropped_batch(rows), size, config["crop_scale"])
        else:
            pixels = resized(self.loader.batch(rows)[0], size)
        images = self.normalise(flip_turn_and_jitter(augment(pixels, config["augmentation"]), config))
        images, own_weight = mix(images, mixup=config["mixup"], cutmix=config["cutmix"])
        return images, [(labels, own_weight)] + ([(labels.roll(1), 1 - own_weight)] if own_weight < 1 else [])

    def _gradient(self, rows: Tensor) -> Tensor:
        """Leaves the gradient of the batch's mean loss in the network, and returns that loss."""

        def backward(prepared: tuple[Tensor, Targets]) -> Tensor:
            with cudnn_tuning(len(rows) == len(self._batches[0])):  # Not for an epoch's last, smaller batch.
                return self._backward(*prepared, len(rows))

        return self._memory.gradient(rows, self._prepare, backward)

    def _backward(self, images: Tensor, targets: Targets, batch_size: int) -> Tensor:
        """Adds these images' share of the batch's gradient to the network's, and returns their share of its loss."""
        losses, start = [], 0
        for micro_batch in chunks(images, self.micro_batch_size):
            part = slice(start, start := start + len(micro_batch))
            with autocast(self.loader.device, self.dtype):
                logits = self._forward(micro_batch).float()
            loss = sum(self._summed_loss(logits, target[part]) * (weight / batch_size) for target, weight in targets)
            assert isinstance(loss, Tensor)
            self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        classes = len(self.loader.images.classes)
        if logits.shape != (len(labels), classes):
            raise ValueError(f"The model's output has shape {tuple(logits.shape)}, not ({len(labels)}, {classes}).")
        return image_losses(logits, labels, self.config["label_smoothing"], self.class_weights).sum()

    def _update(self, factor: float) -> None:
        optimizer = cast(torch.optim.Optimizer, self.optimizer)
        self.scaler.unscale_(optimizer)
        if self.config["grad_clip"]:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.config["grad_clip"])
        self._memory.update(lambda: self.scaler.step(optimizer, factor))
        self.optimizer.zero_grad()
        self.scaler.update()

    def _require_finite(self, loss: float, kind: str) -> float:
        if not math.isfinite(loss):
            epoch = math.ceil(self.epoch)
            raise DivergedError(f"The {kind} loss was {loss} in epoch {epoch}, with lr={self.config['lr']:g}.")
        return loss
