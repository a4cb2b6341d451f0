"""Loads a trained model, and classifies images with the same preprocessing as in validation."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor, nn

from hpo.core.errors import InputError, suggest
from hpo.datasets.decoding import UnreadableImageError, opened, to_square, upright
from hpo.datasets.duplicates import PixelKeys
from hpo.datasets.image_set import Pixels
from hpo.datasets.parallel import read_in_parallel
from hpo.datasets.signatures import thumbnail
from hpo.datasets.source import ProgressCallback
from hpo.devices.backend_flags import true_fp32
from hpo.inference.calibration import Temperature
from hpo.inference.familiarity import Familiarity
from hpo.inference.heat_maps import heat_map, overlay
from hpo.inference.model_folder import StoredModel, found_model
from hpo.inference.pictures import Picture, Pictures, each_picture, square_of
from hpo.inference.resizing import resized
from hpo.inference.scores import predictions_of
from hpo.models.backbones.layers import heads
from hpo.models.card import FAMILIARITY, VALIDATED, network_tensors, with_prefix
from hpo.models.losses import probabilities_of
from hpo.models.network import Normalise, build_network
from hpo.storage.folder import StrPath

_BATCH_SIZE = 64
_SMALLEST_HEAT_MAP = 224


@dataclass(frozen=True)
class Prediction:
    """The most probable class of one image, and its probability."""

    label: str
    probability: float
    unfamiliar: bool | None = field(default=None, kw_only=True)
    """Whether the image is unlike the training images, so that its label is a guess. None for a model of hpo 0.2."""
    path: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    """The image's file, if it was given as one or found in a folder."""


@dataclass(frozen=True)
class MultiLabelPrediction(Prediction):
    """What a multi-label model says of one image. Its most probable class need not be among its `labels`."""

    labels: list[str]
    """The classes whose probabilities reach their thresholds. There may be none."""


@dataclass(frozen=True)
class Outputs:
    """What a classifier makes of some images."""

    logits: Tensor
    unfamiliar: list[bool | None]


class Classifier:
    """A trained image classifier with its preprocessing. Get one from `hpo.load_model`.

    Args:
        stored: The model's weights file and card.
        as_validated: For a checkpoint with `refit_head`, takes the head that has not seen the validation images.

    Attributes:
        classes: The class names, in the order of the logits.
        image_size: The side, in pixels, of the square to which images are scaled.
        channels: 1 for grey input, 3 for colour.
        thresholds: For a multi-label model, the probability from which an image has each class. Else None.
        module: The network in eval mode, with input normalisation and calibration.

    Example:
        >>> classifier = hpo.load_model("model/")
        >>> classifier.module.to("cuda")  # Optional: predictions run on the module's device.
        >>> classifier.predict(["a.jpg", "b.jpg"])
    """

    def __init__(self, stored: StoredModel, *, as_validated: bool = False) -> None:
        card = stored.card
        network = build_network(card, stored.assets())
        weights = safetensors.torch.load_file(stored.weights)
        if any(tensor.isnan().any() for tensor in weights.values()):  # A file of format 1 has no checksum to show that.
            raise InputError(f"{stored.weights} is damaged: some weights are NaN. Export or copy it again.")
        self._familiarity = Familiarity.from_tensors(with_prefix(weights, FAMILIARITY))
        weights = network_tensors(weights) | (with_prefix(weights, VALIDATED) if as_validated else {})
        try:
            network.load_state_dict(weights, strict=stored.base_weights is None)
        except RuntimeError as error:
            raise InputError(
                f"{stored.weights} does not fit the network that {card.config['model']} builds here. Use the code and "
                f"the library versions that it was trained with. {' '.join(str(error).split())[:300]}"
            ) from None
        self._card, self.thresholds = card, card.thresholds
        self.classes, self.image_size, self.channels = card.classes, card.image_size, card.channels
        self.module: nn.Module = nn.Sequential(Normalise(card), network, Temperature(card.temperature)).eval()
        """Maps (batch, channels, image_size, image_size) pixels in 0..255 to logits."""

    def probabilities(self, images: Pictures) -> Tensor:
        """Computes the probability of every class for each image.

        Args:
            images: One image, a folder, a batch as an array or a tensor, or an iterable of images of any size.

        Returns:
            A CPU tensor with a row for each image, and a column for each of `classes`. The rows of a multi-label
            model need not sum to 1.

        Raises:
            HpoError: An image file cannot be read.

        Example:
            >>> row = classifier.probabilities("a.jpg")[0]
            >>> dict(zip(classifier.classes, row.tolist()))
            {'cat': 0.75, 'dog': 0.25}
        """
        return self._probabilities(self._outputs(self._decoded(images)).logits)

    def predict(self, images: Pictures) -> list[Prediction]:
        """Finds the most probable class of each image and, with a multi-label model, all its `labels`.

        Args:
            images: One image, a folder, a batch as an array or a tensor, or an iterable of images of any size.

        Returns:
            A `Prediction` for each image, in order. A single image gives a list of one.

        Raises:
            HpoError: An image file cannot be read.

        Example:
            >>> classifier.predict(["a.jpg", "b.jpg"])
            [Prediction(label='cat', probability=0.75, unfamiliar=False), Prediction(label='dog', ...)]
        """
        paths: list[str | None] = []

        def decode(image: Any) -> Pixels:
            paths.append(str(image) if isinstance(image, str | os.PathLike) else None)
            return square_of(image, self._card)

        predictions = self._predictions(self._outputs(map(decode, each_picture(images, self._card))))
        return [replace(each, path=path) for each, path in zip(predictions, paths, strict=True)]

    def explain(self, image: Picture, label: str | None = None) -> Image.Image:
        """Draws a heat map over an image, which is brightest where the image speaks most for a class.

        Args:
            image: A path, a file's bytes, a PIL image, an array or a tensor.
            label: One of `classes`. The default is the most probable one.

        Returns:
            The square that the model sees of the image, at 224 pixels or more.

        Example:
            >>> classifier.explain("a.jpg").save("why.png")
        """
        if label is not None and label not in self.classes:
            raise InputError(f"The model has no class {label!r}. {suggest(label, self.classes)}")
        pixels = square_of(image, self._card)
        number = self.classes.index(label) if label is not None else int(self._outputs(iter([pixels])).logits.argmax())
        heat = heat_map(self.module, self._input(torch.from_numpy(np.stack([pixels])))[0], number)
        return overlay(pixels, heat, max(_SMALLEST_HEAT_MAP, len(pixels)))

    def _decoded(self, images: Pictures) -> Iterator[Pixels]:
        return (square_of(image, self._card) for image in each_picture(images, self._card))

    def _input(self, pixels: Tensor) -> Tensor:
        on_device = pixels.to(next(self.module.buffers()).device)
        return rearrange(resized(on_device, self.image_size), "b h w c -> b c h w")

    @torch.no_grad()
    def _outputs(self, images: Iterator[Pixels]) -> Outputs:
        rows, unfamiliar = [torch.empty(0, len(self.classes))], list[bool | None]()
        while batch := list(islice(images, _BATCH_SIZE)):
            pixels = torch.from_numpy(np.stack(batch))
            features: list[Tensor] = []
            with true_fp32(), ExitStack() as hooks:  # In fp32, as the sweep's test score was.
                if self._familiarity.by_features:
                    (head,) = heads(self.module[1])  # type: ignore[index]
                    hooks.enter_context(head.register_forward_pre_hook(partial(_keep_input, features)))
                rows.append(self.module(self._input(pixels)).cpu())
            unfamiliar += self._familiarity.is_unfamiliar(pixels, features[0] if features else None)
        return Outputs(torch.cat(rows), unfamiliar)

    def _outputs_of_files(
        self, files: Sequence[str], progress: ProgressCallback, keys: PixelKeys | None = None
    ) -> tuple[Outputs, dict[int, str]]:
        """The outputs for the readable files, and the fault of each other file by its position.

        Each readable image is also added to `keys`.
        """
        unreadable, card = {}, self._card
        size = card.decoded_size or card.image_size

        def pixels_or_fault(file: str) -> tuple[Pixels, Pixels]:
            try:
                with opened(Path(file)) as encoded:
                    image = upright(encoded, size, card.channels, card.levels, card.bands)
                    return to_square(image, size, card.resize), thumbnail(image)
            except InputError as error:  # An image past the size limit does not cost the others either.
                raise UnreadableImageError(str(error)) from None

        def readable() -> Iterator[Pixels]:
            decoded = progress(read_in_parallel(pixels_or_fault, files), len(files), "Classifying images")
            for position, result in enumerate(decoded):
                if isinstance(result, UnreadableImageError):
                    unreadable[position] = str(result)
                    continue
                pixels, small = result
                if keys is not None:
                    keys.add(pixels.tobytes(), small)
                yield pixels

        return self._outputs(readable()), unreadable

    def _probabilities(self, logits: Tensor) -> Tensor:
        return probabilities_of(logits, multi_label=self.thresholds is not None)

    def _predictions(self, outputs: Outputs) -> list[Prediction]:
        probabilities = self._probabilities(outputs.logits)
        highest, labels = (column.tolist() for column in probabilities.max(dim=1))
        best = [(self.classes[label], probability) for label, probability in zip(labels, highest, strict=True)]
        if self.thresholds is None:
            return [Prediction(*each, unfamiliar=mark) for each, mark in zip(best, outputs.unfamiliar, strict=True)]
        given = predictions_of(probabilities.numpy(), self.thresholds)
        return [
            MultiLabelPrediction(*each, list(compress(self.classes, row)), unfamiliar=mark)
            for each, row, mark in zip(best, given, outputs.unfamiliar, strict=True)
        ]


def _keep_input(kept: list[Tensor], layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    kept.append(arguments[0])


def load_model(place: StrPath) -> Classifier:
    """Loads a trained model for prediction, on the CPU.

    If the architecture comes from a user's file, such as `nets.py:build`, the copy of that file stored with the
    model is executed. Load only models that you trust.

    Args:
        place: A folder written by `hpo export`, a trial's weights file, or a sweep's folder or name. A sweep gives
            its winner or, while it has none, its best model so far.

    Returns:
        The model as a `Classifier`.

    Raises:
        HpoError: There is no model at `place`, or no trial of the sweep has a score yet.

    Example:
        >>> hpo.load_model("model/").predict("new.jpg")
        [Prediction(label='cat', probability=0.75, unfamiliar=False)]
    """
    if not isinstance(place, str | os.PathLike):
        raise InputError(f"A {type(place).__name__} names no model. Give the path of an export, or a sweep.")
    with found_model(place) as stored:
        return Classifier(stored)
