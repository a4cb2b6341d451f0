"""Trains a network by gradient descent: from scratch, or on top of a pretrained part that stays frozen."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from hpo.core.hashing import derive_seed
from hpo.devices.backend_flags import cudnn_tuning
from hpo.devices.setup import autocast
from hpo.models.backbones.splitting import split_after_frozen
from hpo.models.card import with_prefix
from hpo.training.averaging import BatchNorm
from hpo.training.compilation import Compile
from hpo.training.cuda_graph import GraphedStep
from hpo.training.evaluation import Outputs
from hpo.training.fitted_head import FittedHead
from hpo.training.frozen_features import FrozenFeatures
from hpo.training.hyperparameters import changes_images
from hpo.training.inputs import Inputs, Pixels, plain_images
from hpo.training.lagged_scalar import LaggedScalar
from hpo.training.model import Model
from hpo.training.out_of_memory import chunks
from hpo.training.random_state import get_random_state, seed_everything, set_random_state
from hpo.training.step import Step

_BATCH_NORM_IMAGES = 1024


class GradientDescent:
    """The `Learner` that takes an optimizer's steps.

    A frozen first part is run once for each image: the rest is validated on its cached output, and trained on that
    too unless images are augmented.

    Each epoch's order of images and its randomness follow from the seed and the epoch's number. A state from inside
    an epoch also holds the generators, so a resume from any step repeats an uninterrupted run exactly.

    Args:
        compiler: Makes the forward pass for training, if that runs the whole network.
        cuda_graphs: Whether to replay the step as a CUDA graph. `warn` is told if it cannot be.
    """

    milestones: Sequence[int] = ()

    def __init__(
        self,
        model: Model,
        compiler: Compile | None = None,
        cuda_graphs: bool = False,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.model, config, rows = model, model.config, model.loader.rows("train")
        split = model.pretrained and split_after_frozen(model.network, plain_images(model, rows[:2]), config["dropout"])
        self.inputs: Inputs = FrozenFeatures(model, split) if split else Pixels(model)
        self._training = self.inputs if split and not changes_images(config) else Pixels(model, augmented=True)
        self._fits_head = bool(model.pretrained and config["fit_head"])
        self._step = Step(model, self._training)
        self._run = GraphedStep(self._step, model, warn) if cuda_graphs else self._step
        if compiler and self._training is not self.inputs:
            self._enter_training_mode()
            self._training.forward = compiler(model)
        self.step, self.steps_per_epoch, self._train_images = 0, len(chunks(rows, config["batch_size"])), len(rows)
        self._batches: list[Tensor] = []
        self._restored_random_state: dict[str, Tensor] = {}
        self._begin_next_result()

    def _begin_next_result(self) -> None:
        self.images, self._is_paused = 0, True
        self._loss_sum = torch.zeros((), device=self.model.device)
        """The batches' losses since the last result, each weighted by its share of an epoch."""
        self._lagged_loss = LaggedScalar()
        self.recent_loss: float | None = None

    def set_up(self) -> Iterator[None]:
        if self._fits_head and self.step == 0:
            yield from FittedHead(self.model).fit_for_fine_tuning()

    def advance(self, cooldown: float = 1.0) -> None:
        model, loader = self.model, self.model.loader
        finished_epochs, index = divmod(self.step, self.steps_per_epoch)
        if index == 0 or not self._batches:
            seed_everything(derive_seed(model.seed, finished_epochs + 1))
            self._batches = chunks(loader.rows("train", shuffle=True), model.config["batch_size"])
            if index:
                set_random_state(self._restored_random_state, model.device)
        if index == 0 or self._is_paused:
            self._is_paused = False
            self._enter_training_mode()
            self._training.expect(self._batches[index:])

        rows, scalars = self._batches[index], self._step.scalars(self.step, self.steps_per_epoch, cooldown)
        arguments = loader.to_device(scalars), loader.labels_of(rows), *self._training.take(rows)
        with cudnn_tuning(len(rows) == len(self._batches[0])):  # Not for an epoch's last, smaller batch.
            loss = model.micro_batch.retry(lambda: self._run(*arguments), lambda: not self._step.is_updating)
        self.step += 1
        self.images += len(rows)
        self._loss_sum.add_(loss, alpha=len(rows) / self._train_images)
        self.recent_loss = self._lagged_loss.read(self._loss_sum * (self._train_images / self.images))

    def fit(self) -> float:
        return float(self._loss_sum) * (self._train_images / self.images)

    @contextmanager
    def predicting(self) -> Iterator[None]:
        average, random_state = self._step.average, get_random_state(self.model.device)
        with average.applied(self._batch_norm_pass) if average else nullcontext():
            yield
        set_random_state(random_state, self.model.device)
        self._begin_next_result()

    def refit(self, val: Outputs) -> None:
        return None

    def state(self) -> dict[str, Tensor]:
        parts = {
            "network": self.model.changed_tensors(),
            "random": get_random_state(self.model.device) if self.step % self.steps_per_epoch else {},
            "progress": {
                "step": torch.tensor(self.step),
                "images": torch.tensor(self.images),
                "loss_sum": self._loss_sum,
                "micro_batch_size": torch.tensor(self.model.micro_batch.size),
            },
        }
        own = {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}
        return own | self._step.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """A state of format 1 does not say how far training had come. Set `step` before restoring one."""
        self.model.load_weights(with_prefix(state, "network/"))
        # Fused kernels ignore strides, so each tensor must keep its weight's memory layout. `copy_` ensures that.
        for name, tensor in self._step.state().items():
            if name in state or not name.startswith("scaler/"):  # Its last device may have had no need of fp16.
                tensor.copy_(state[name])
        self._batches, self._restored_random_state = [], with_prefix(state, "random/")
        self._begin_next_result()
        if progress := with_prefix(state, "progress/"):
            self.step, self.images = int(progress["step"]), int(progress["images"])
            self._loss_sum.copy_(progress["loss_sum"])
            self.model.micro_batch.size = int(progress.get("micro_batch_size", self.model.micro_batch.size))

    def _batch_norm_pass(self) -> None:
        """Runs the network on some training images: up to 1,024, and an eighth of those since the last result."""
        model, batch_size = self.model, self.model.config["batch_size"]
        rows = torch.cat(self._batches)[: min(_BATCH_NORM_IMAGES, max(batch_size, self.images // 8))]
        batches = chunks(rows, model.micro_batch.size)
        self.inputs.expect(batches)
        for batch in batches:
            prepared = self.inputs.prepare(*self.inputs.take(batch))
            with autocast(model.device, model.dtype):
                self.inputs.forward(prepared)

    def _enter_training_mode(self) -> None:
        for module in self.model.network.train().modules():
            # A frozen BatchNorm keeps its running statistics. So do those that a head was fitted under, since a
            # batch's own would undo the fit at the first step.
            if isinstance(module, BatchNorm):
                is_frozen = module.affine and not module.weight.requires_grad
                module.train(module.training and not (is_frozen or self._fits_head))
