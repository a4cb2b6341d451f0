"""What a network is fed: pixels, or the cached features of its frozen part, behind one interface."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor

from hpo.devices.setup import autocast
from hpo.inference.resizing import resized
from hpo.training.augment import augment, flip_turn_and_jitter, random_resized_crop
from hpo.training.model import Model
from hpo.training.planner import FrozenCosts

Forward = Callable[[Tensor], Tensor]


class Inputs(FrozenCosts, Protocol):
    """Gives the logits of some rows as `forward(prepare(*take(rows)))`. Only `take` needs the host."""

    forward: Forward

    def expect(self, batches: Sequence[Tensor]) -> None:
        """Names the rows of the next calls of `take`, so that they can be read ahead."""

    def take(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Tensors on the device, each with an entry for every row."""

    def prepare(self, *taken: Tensor) -> Tensor: ...

    def example(self, images: int) -> Tensor:
        """A prepared batch for timing `forward`, for which no frozen part is run."""


class Pixels:
    """Images for the whole network. `augmented` ones are changed at random, as the trial's config says."""

    frozen_seconds = 0.0

    def __init__(self, model: Model, *, augmented: bool = False) -> None:
        self.forward: Forward = model.network
        self._model, self._is_augmented = model, augmented
        self._crops = augmented and model.config["crop_scale"] < 1

    def expect(self, batches: Sequence[Tensor]) -> None:
        self._model.loader.expect(batches, uncropped=self._crops)

    def take(self, rows: Tensor) -> tuple[Tensor, ...]:
        return self._model.loader.uncropped_batch(rows) if self._crops else (self._model.loader.batch(rows),)

    def prepare(self, *taken: Tensor) -> Tensor:
        config, size = self._model.config, self._model.card.image_size
        if self._crops:
            pixels = random_resized_crop(taken[0], taken[1], size, config["crop_scale"])
        else:
            pixels = resized(taken[0], size)
        if self._is_augmented:
            images = flip_turn_and_jitter(augment(pixels, config["augmentation"]), config)
        else:
            images = rearrange(pixels, "b h w c -> b c h w")
        normalised: Tensor = self._model.normalise(images)
        return normalised

    def example(self, images: int) -> Tensor:
        return plain_images(self._model, self._model.loader.rows("train")[:images])

    def estimate_frozen_seconds(self, split: str, images: float) -> float:
        return 0.0


def plain_images(model: Model, rows: Tensor) -> Tensor:
    """The whole network's input for these rows, without augmentation."""
    pixels = Pixels(model)
    return pixels.prepare(*pixels.take(rows))


def predict(model: Model, inputs: Inputs, rows: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields `rows` in batches as large as memory allows, each with its logits."""

    @torch.no_grad()
    def next_logits() -> Tensor:
        prepared = inputs.prepare(*inputs.take(rows[: limit.size]))
        with autocast(model.device, dtype):
            return inputs.forward(prepared).float()

    limit = model.inference_batch
    inputs.expect(rows.split(limit.size))
    while len(rows):
        logits = limit.retry(next_logits)
        yield rows[: len(logits)], logits
        rows = rows[len(logits) :]
