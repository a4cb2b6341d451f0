"""Trains networks that start from pretrained weights, without running their frozen part twice on the same image."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.core.trial import Result
from hpo.datasets.image_set import strata_of
from hpo.models.backbones.layers import heads
from hpo.models.backbones.splitting import NetworkSplit, split_after_frozen, split_at_head
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.network import pretrained_weights
from hpo.models.weights import deserialise
from hpo.training.augment import changes_images
from hpo.training.batch_loader import BatchLoader
from hpo.training.compilation import Compile
from hpo.training.evaluation import IsEnough, evaluation_order
from hpo.training.frozen_features import CPU_BATCH_SIZE, FrozenFeatures
from hpo.training.trainer import Targets, Trainer

_FEWEST_IMAGES_FOR_A_HEAD, _FEWEST_PER_CLASS = 256, 8
"""Before fine-tuning, the head is fitted to this many images, or to all whose features are cached if they are more."""
_FIRST_RESULT_IMAGES = 64


def create_trainer(card: ModelCard, assets: ModelAssets, loader: BatchLoader, seed: int) -> Trainer:
    if pretrained_weights(card, assets) is None:
        return Trainer(card, assets, loader, seed)
    return (LinearProbe if is_linear_probe(card.config) else FineTuner)(card, assets, loader, seed)


def is_linear_probe(config: Config) -> bool:
    return bool(config["fit_head"]) and config["freeze"] == 1 and not changes_images(config)


class FineTuner(Trainer):
    """Validates on the cached output of the frozen part, and trains on it too unless images are augmented."""

    def __init__(self, card: ModelCard, assets: ModelAssets, loader: BatchLoader, seed: int) -> None:
        super().__init__(card, assets, loader, seed)
        pretrained = pretrained_weights(card, assets)
        assert pretrained is not None
        self._pretrained = pretrained
        self._is_augmented = changes_images(self.config)
        self._val_order = evaluation_order(loader, "val", shuffle=True).tolist()
        self._cached_val_images: int | None = None

    @cached_property
    def frozen(self) -> FrozenFeatures | None:
        """None if nothing is frozen, or if the network cannot be split after its frozen part."""
        split = split_after_frozen(self.network, self._example(), self.config["dropout"])
        return self._features_of(split) if split else None

    @cached_property
    def train_order(self) -> list[int]:
        """The training rows in an order that all trials share, and of which every first part is stratified."""
        images = self.loader.images
        rows = np.random.RandomState(0).permutation(images.splits["train"])
        strata, places = strata_of(images.labels[rows]), np.empty(len(rows))
        for stratum, count in zip(*np.unique(strata, return_counts=True), strict=True):
            places[strata == stratum] = np.arange(count) / count
        return [int(row) for row in rows[places.argsort(stable=True)]]

    def compile(self, compiler: Compile) -> None:
        if self._is_augmented or self.frozen is None:  # Otherwise a step does not run the whole network.
            super().compile(compiler)

    def set_up(self) -> Iterator[None]:
        if self.step == 0 and self.config["fit_head"]:
            features, order = self._head_features(), self.train_order
            fewest = max(_FEWEST_IMAGES_FOR_A_HEAD, _FEWEST_PER_CLASS * len(self.card.classes))
            rows, parts = self.loader.as_rows(order[: max(fewest, features.count_cached(order))]), []
            batches = rows.split(CPU_BATCH_SIZE if self.loader.device.type == "cpu" else self.micro_batch_size)
            self.loader.expect(batches)
            for batch in batches:
                parts.append(self._get(features, batch, order))
                yield
            self._fit_head(torch.cat(parts), rows)
        _ = self.frozen  # Splitting the network takes a moment, which is not training.

    @property
    def frozen_seconds(self) -> float:
        return self.frozen.seconds if self.frozen else 0.0

    def estimate_frozen_seconds(self, split: str, images: float) -> float:
        if self.frozen is None:
            return 0.0
        if split == "test":
            return images * self.frozen.seconds_per_image(torch.float32)
        if self._cached_val_images is None:
            self._cached_val_images = self.frozen.count_cached(self._val_order)
        return max(0, images - self._cached_val_images) * self.frozen.seconds_per_image(self.dtype)

    def weights(self) -> dict[str, Tensor]:
        return self._changed_tensors() if self.card.base_weights else self.network.state_dict()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(weights, strict=False)

    def _enter_training_mode(self) -> None:
        super()._enter_training_mode()
        if self.config["fit_head"]:
            # The head was fitted under the published statistics, and a batch's own would undo that at the first step.
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()

    def _network_state(self) -> dict[str, Tensor]:
        return self._changed_tensors()

    def _changed_tensors(self) -> dict[str, Tensor]:
        frozen, buffers = self._published
        state = self.network.state_dict()
        unchanged = frozen | {name for name, published in buffers.items() if state[name].equal(published)}
        return {name: tensor for name, tensor in state.items() if name not in unchanged}

    @cached_property
    def _published(self) -> tuple[set[str], dict[str, Tensor]]:
        """The names of the frozen weights that are as published, and the published buffers, which may yet change."""
        base, frozen, buffers = deserialise(self._pretrained.content), set(), {}
        # By address, since a hub model's state dict has other names than its parameters.
        weights = {weight.data_ptr(): weight for weight in self.network.parameters()}
        for name, tensor in self.network.state_dict().items():
            weight = weights.get(tensor.data_ptr())
            if name in base and (weight is None or not weight.requires_grad) and tensor.cpu().equal(base[name]):
                if weight is None:
                    buffers[name] = tensor.clone()
                else:
                    frozen.add(name)
        return frozen, buffers

    def _prepare(self, rows: Tensor) -> tuple[Tensor, Targets]:
        if self.frozen is None or self._is_augmented:
            return super()._prepare(rows)
        return self._get(self.frozen, rows, self.train_order), [(self.loader.labels_of(rows), 1.0)]

    def _forward(self, inputs: Tensor) -> Tensor:
        return super()._forward(inputs) if self.frozen is None or self._is_augmented else self.frozen.split.rest(inputs)

    def _predict(self, rows: Tensor, split: str) -> Tensor:
        # The test runs the whole network, as an exported model does.
        if split == "test" or self.frozen is None:
            return super()._predict(rows, split)
        self._cached_val_images = None
        upcoming = self._val_order if split == "val" else self.train_order
        return self.frozen.split.rest(self._get(self.frozen, rows, upcoming))

    def _get(self, features: FrozenFeatures, rows: Tensor, upcoming: list[int]) -> Tensor:
        return self._memory.retry(lambda: features.get(rows, self.micro_batch_size, upcoming, self.heartbeat))

    def _example(self) -> Tensor:
        return self.inputs(self.loader.rows("train")[:2])

    def _features_of(self, split: NetworkSplit) -> FrozenFeatures:
        digest = self._pretrained.sha256
        return FrozenFeatures(self.network, split, self.card, digest, self.loader, self.inputs, self.dtype)

    def _head_features(self) -> FrozenFeatures:
        if (split := split_at_head(self.network, self._example())) is None:
            raise InputError(f"The head of {self.config['model']} is not one linear layer. Remove `fit_head`.")
        return self._features_of(split)

    @torch.no_grad()
    def _fit_head(self, features: Tensor, rows: Tensor) -> float:
        """Returns the loss on those images."""
        from hpo.training.logistic_regression import fit_head  # scipy takes a second to import.

        evenly = torch.ones(len(self.card.classes), device=self.loader.device)
        fitted = fit_head(
            features, self.loader.labels_of(rows), evenly if self.class_weights is None else self.class_weights
        )
        (head,) = heads(self.network)
        assert isinstance(head, nn.Linear)
        head.weight.copy_(fitted.weight)
        if head.bias is not None:
            head.bias.copy_(fitted.bias)
        return fitted.loss


class LinearProbe(FineTuner):
    """A frozen backbone under a fitted head.

    A step computes the features of the next few images, and each result fits the head anew to all so far. The trial
    is complete after one epoch.
    """

    single_pass = True

    def __init__(self, card: ModelCard, assets: ModelAssets, loader: BatchLoader, seed: int) -> None:
        super().__init__(card, assets, loader, seed)
        self.average = None
        # Independent of `batch_size` and the device, so that a saved `step` always means the same images.
        self._step_rows = list(loader.as_rows(self.train_order).split(CPU_BATCH_SIZE))
        self.steps_per_epoch = len(self._step_rows)
        self._features: list[Tensor] = []
        self._fitted_loss = float(np.log(len(card.classes)))

    @cached_property
    def frozen(self) -> FrozenFeatures:
        return self._head_features()

    @property
    def loss(self) -> float:
        return self._fitted_loss

    @property
    def wants_a_result(self) -> bool:
        """Whenever the images have doubled, so that backbones can be compared on the same images."""
        images = self.step * CPU_BATCH_SIZE
        return images >= max(_FIRST_RESULT_IMAGES, len(self.card.classes)) and self.step.bit_count() == 1

    def set_up(self) -> Iterator[None]:
        _ = self.frozen
        for batch in self._step_rows[len(self._features) : self.step]:
            self._features.append(self._get(self.frozen, batch, self.train_order))
            yield

    def train_step(self) -> None:
        steps = 1 if self.loader.device.type == "cpu" else max(1, self.micro_batch_size // CPU_BATCH_SIZE)
        if self._started is None:
            self._started = time.perf_counter()
            remaining = self.train_order[len(self._features) * CPU_BATCH_SIZE :]
            self.loader.expect(self.loader.as_rows(remaining).split(steps * CPU_BATCH_SIZE))
        if self.step == len(self._features):
            rows = torch.cat(self._step_rows[self.step : self.step + steps])
            self._features += self._get(self.frozen, rows, self.train_order).split(CPU_BATCH_SIZE)
        self.images += len(self._step_rows[self.step])
        self.step += 1
        self.recent_loss = self._fitted_loss

    @contextmanager
    def validation(self) -> Iterator[Callable[[IsEnough | None, bool, str | None], Result]]:
        began = time.perf_counter()
        self._fitted_loss = self._fit_head(
            torch.cat(self._features[: self.step]), torch.cat(self._step_rows[: self.step])
        )
        self.fitting_seconds = time.perf_counter() - began
        with super().validation() as validate:
            yield lambda *arguments: replace(validate(*arguments), single_pass=True)
