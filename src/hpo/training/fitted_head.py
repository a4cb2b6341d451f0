"""Fits a head to a frozen backbone's features: as a whole trial, or as the start of fine-tuning."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpo.core.errors import InputError
from hpo.datasets.arrays import strata_of
from hpo.datasets.image_set import ImageSet
from hpo.models.backbones.layers import heads
from hpo.models.backbones.splitting import split_at_head
from hpo.models.kernel_head import KernelHead
from hpo.training.evaluation import Outputs
from hpo.training.frozen_features import CPU_BATCH_SIZE, FrozenFeatures
from hpo.training.inputs import Inputs, plain_images
from hpo.training.linear_head import LinearHead
from hpo.training.model import Model
from hpo.training.ridge_regression import fit_kernel_ridge, fit_ridge

_IMAGES_PER_STEP = CPU_BATCH_SIZE
"""Independent of `batch_size` and the device, so that a saved `step` always means the same images."""
_FIRST_RESULT_IMAGES = 64
_FEWEST_IMAGES, _FEWEST_PER_CLASS = 256, 8
"""Before fine-tuning, the head is fitted to this many images, or to all whose features are cached if they are more."""


def head_features(model: Model) -> FrozenFeatures:
    """What the head reads of each image, while the backbone has its published weights."""
    split = split_at_head(model.network, plain_images(model, model.loader.rows("train")[:2]))
    if split is None:
        raise InputError(f"The head of {model.config['model']} is not one linear layer. Remove `fit_head`.")
    return FrozenFeatures(model, split)


@dataclass(frozen=True)
class Refit:
    """What remains of a head that has been fitted again, to the training and the validation images together."""

    validated_weights: dict[str, Tensor]
    """Those that got the validation score."""
    cross_validated: Outputs | None
    """For ridge, the logits that the images get from fits that have not seen their groups."""


class FittedHead:
    """The `Learner` of a linear probe.

    A step computes the features of the next few images, and each result fits the head anew to all so far. Results come
    whenever the images have grown fourfold, so that a probe which runs out of time has a model too.
    """

    def __init__(self, model: Model) -> None:
        self.model, self._frozen = model, head_features(model)
        self.inputs: Inputs = self._frozen
        self._rows = stratified_order(model.loader.images)
        self._features: list[Tensor] = []
        self._images_read = 0
        self.step = self.images = 0
        self.steps_per_epoch = math.ceil(len(self._rows) / _IMAGES_PER_STEP)
        classes = len(model.card.classes)
        parts = [self.steps_per_epoch // 4**power for power in range(self.steps_per_epoch.bit_length(), 0, -1)]
        fewest_steps = max(_FIRST_RESULT_IMAGES, classes) / _IMAGES_PER_STEP
        self.milestones: Sequence[int] = [*(step for step in parts if step >= fewest_steps), self.steps_per_epoch]
        self.recent_loss: float | None = math.log(classes)

    def set_up(self) -> Iterator[None]:
        self.inputs.expect([self._rows])
        yield from self._read_up_to(self.step * _IMAGES_PER_STEP)

    def advance(self, cooldown: float = 1.0) -> None:
        """Takes as many steps as one of the device's batches holds."""
        before = self._images_read
        if self.images == 0 or self.step in self.milestones:
            self.inputs.expect([self._rows[before:]])
        milestone = min(step for step in self.milestones if step > self.step)
        self.step = min(milestone, self.step + max(1, self._frozen.batch_size // _IMAGES_PER_STEP))
        list(self._read_up_to(self.step * _IMAGES_PER_STEP))
        self.images += self._images_read - before

    def fit(self) -> float:
        self.recent_loss = self._fit(self._rows[: self._images_read], torch.cat(self._features)).loss
        return self.recent_loss

    def refit(self, val: Outputs) -> Refit | None:
        if not self.model.config["refit_head"]:
            return None
        validated = {name: tensor.clone() for name, tensor in self.model.changed_tensors().items()}
        rows = torch.cat([val.rows, self._rows[: self._images_read]])
        held_out = self._fit(rows, torch.cat([*self.inputs.take(val.rows), *self._features])).held_out
        if held_out is None:
            return Refit(validated, None)
        rows = rows[held_out[0].cpu()]
        return Refit(validated, Outputs(rows, held_out[1], self.model.loader.labels_of(rows)))

    def _fit(self, rows: Tensor, features: Tensor) -> LinearHead:
        model, labels, class_weights = self.model, self.model.loader.labels_of(rows), self.model.class_weights
        if class_weights is None:
            class_weights = features.new_ones(len(model.card.classes))
        (head,) = heads(model.network)
        if isinstance(head, KernelHead):
            fitted = fit_kernel_ridge(features, labels, class_weights, model.loader.groups_of(rows), len(head.centres))
        elif model.config["head"] == "ridge":
            fitted = fit_ridge(features, labels, class_weights, model.loader.groups_of(rows))
        else:
            from hpo.training.logistic_regression import fit_head  # scipy takes a second to import.

            fitted = fit_head(features, labels, class_weights)
        solved = {"weight": fitted.weight, "bias": fitted.bias, **fitted.kernel}
        for name, parameter in head.named_parameters():
            parameter.detach().copy_(solved[name])
        return fitted

    def fit_for_fine_tuning(self) -> Iterator[None]:
        """Fits the head once, to as many images as are cheap to have. It yields between batches."""
        fewest = max(_FEWEST_IMAGES, _FEWEST_PER_CLASS * len(self.model.card.classes))
        self.inputs.expect([self._rows])
        yield from self._read_up_to(max(fewest, self._frozen.count_cached(self._rows)))
        self.fit()

    @contextmanager
    def predicting(self) -> Iterator[None]:
        yield
        self.images = 0

    def state(self) -> dict[str, Tensor]:
        return {"progress/step": torch.tensor(self.step), "progress/images": torch.tensor(self.images)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.step, self.images = int(state["progress/step"]), int(state["progress/images"])

    def _read_up_to(self, images: int) -> Iterator[None]:
        while self._images_read < min(images, len(self._rows)):
            rows = self._rows[self._images_read : images][: self._frozen.batch_size]
            self._features += self.inputs.take(rows)
            self._images_read += len(rows)
            yield


def stratified_order(images: ImageSet) -> Tensor:
    """The training rows in an order that all trials share, and of which every first part is stratified."""
    rows = np.random.RandomState(0).permutation(images.splits["train"])
    strata, places = strata_of(images.labels[rows]), np.empty(len(rows))
    for stratum, count in zip(*np.unique(strata, return_counts=True), strict=True):
        places[strata == stratum] = np.arange(count) / count
    return torch.from_numpy(rows[places.argsort(stable=True)])
