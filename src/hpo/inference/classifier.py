"""Loads a trained model, and classifies images with the same preprocessing as in validation."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from einops import rearrange
from numpy.typing import NDArray
from PIL import Image, ImageFile
from torch import Tensor, nn

from hpo.core.errors import InputError, suggest
from hpo.datasets.containers.records import as_values
from hpo.datasets.decoding import UnreadableImageError, opened, to_pixels, to_square, upright
from hpo.datasets.duplicates import PixelKeys
from hpo.datasets.image_set import Pixels
from hpo.datasets.parallel import read_in_parallel
from hpo.datasets.readers.listing import list_files
from hpo.datasets.scans import array_scan
from hpo.datasets.signatures import thumbnail
from hpo.datasets.source import ProgressCallback
from hpo.devices.backend_flags import true_fp32
from hpo.inference.calibration import Temperature
from hpo.inference.familiarity import Familiarity, HeadInput
from hpo.inference.heat_maps import heat_map, overlay
from hpo.inference.model_folder import StoredModel, found_model
from hpo.inference.resizing import resized
from hpo.inference.scores import predictions_of
from hpo.models.card import FAMILIARITY, VALIDATED, network_tensors, with_prefix
from hpo.models.losses import probabilities_of
from hpo.models.network import Normalise, build_network
from hpo.storage.folder import StrPath

Picture = StrPath | bytes | Image.Image | NDArray[Any] | Tensor
"""An image file's path or bytes, a PIL image, or pixels in 0..255 or 0..1 with their channels first or last."""
Pictures = Picture | Iterable[Picture]
_MOST_BANDS = 16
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
        familiarity = with_prefix(weights, FAMILIARITY)
        self._familiarity = Familiarity.from_tensors(familiarity) if familiarity else None
        weights = network_tensors(weights) | (with_prefix(weights, VALIDATED) if as_validated else {})
        try:
            network.load_state_dict(weights, strict=stored.base_weights is None)
        except RuntimeError as error:
            raise InputError(
                f"{stored.weights} does not fit the network that {card.config['model']} builds here. Use the code and "
                f"the library versions that it was trained with. {' '.join(str(error).split())[:300]}"
            ) from None
        self._decoding = card.decoded_size or card.image_size, card.channels, card.resize, card.levels, card.bands
        self.thresholds, self._temperature = card.thresholds, card.temperature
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
            return self._pixels(image)

        predictions = self._predictions(self._outputs(map(decode, self._pictures(images))))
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
        pixels = self._pixels(image)
        number = self.classes.index(label) if label is not None else int(self._outputs(iter([pixels])).logits.argmax())
        heat = heat_map(self.module, self._input(torch.from_numpy(np.stack([pixels])))[0], number)
        return overlay(pixels, heat, max(_SMALLEST_HEAT_MAP, len(pixels)))

    def _decoded(self, images: Pictures) -> Iterator[Pixels]:
        return map(self._pixels, self._pictures(images))

    def _input(self, pixels: Tensor) -> Tensor:
        on_device = pixels.to(next(self.module.buffers()).device)
        return rearrange(resized(on_device, self.image_size), "b h w c -> b c h w")

    @torch.no_grad()
    def _outputs(self, images: Iterator[Pixels]) -> Outputs:
        rows, unfamiliar = [torch.empty(0, len(self.classes))], list[bool | None]()
        while batch := list(islice(images, _BATCH_SIZE)):
            pixels = torch.from_numpy(np.stack(batch))
            with true_fp32(), HeadInput(self.module) as head_input:  # In fp32, as the sweep's test score was.
                logits = self.module(self._input(pixels)).cpu()
            rows.append(logits)
            if self._familiarity is None:
                unfamiliar += [None] * len(batch)
            else:
                features = head_input.features(logits * self._temperature)
                unfamiliar += self._familiarity.is_unfamiliar(pixels, features).tolist()
        return Outputs(torch.cat(rows), unfamiliar)

    def _outputs_of_files(
        self, files: Sequence[str], progress: ProgressCallback, keys: PixelKeys | None = None
    ) -> tuple[Outputs, dict[int, str]]:
        """The outputs for the readable files, and the fault of each other file by its position.

        Each readable image is also added to `keys`.
        """
        unreadable, (size, channels, resize, levels, bands) = {}, self._decoding

        def pixels_or_fault(file: str) -> tuple[Pixels, Pixels]:
            try:
                with opened(Path(file)) as encoded:
                    image = upright(encoded, size, channels, levels, bands)
                    return to_square(image, size, resize), thumbnail(image)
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

    def _pictures(self, images: Any) -> Iterator[Any]:
        """Each image among `images`, with the folders among them listed."""
        if isinstance(images, str | os.PathLike) and Path(images).is_dir():
            listing = list_files(Path(images))
            if not listing.images:
                raise InputError(f"{images} holds no images. Name image files, or a folder that has some.")
            yield from (listing.root / image for image in listing.images)
        elif isinstance(images, str | os.PathLike | bytes | Image.Image) or self._is_one_array(images):
            yield images
        elif isinstance(images, Iterable) and not isinstance(images, Mapping) and not hasattr(images, "columns"):
            for each in images:
                yield from [each] if hasattr(each, "ndim") else self._pictures(each)
        else:
            raise InputError(
                f"A {type(images).__name__} is no image. Give a path, a folder, a file's bytes, a PIL image, an array "
                "or a tensor, or several of those."
            )

    def _is_one_array(self, images: Any) -> bool:
        """Three axes are one image if the last can be its channels, or if the first are as many as the model's."""
        shape = getattr(images, "shape", ())
        if len(shape) == 2:
            return bool(shape[1] != self._decoding[0] ** 2 and not hasattr(images, "columns"))  # Or flattened images.
        return len(shape) == 3 and (shape[2] in (1, 3, 4, *self._bands()) or shape[0] == self.channels)

    def _bands(self) -> range:
        """The numbers of bands that an array may have, if the model was trained on some of many."""
        return range(max(bands), _MOST_BANDS) if (bands := self._decoding[-1]) else range(0)

    def _pixels(self, image: Any) -> Pixels:
        if isinstance(image, Image.Image):
            is_unread = isinstance(image, ImageFile.ImageFile) and image.tile and image.fp and not image.tell()
            if not (is_unread and image.format in ("PNG", "TIFF", "PPM")):
                # Without a copy, `to_pixels` would shrink the caller's image if that is a JPEG not yet loaded.
                return to_pixels(image.copy(), *self._decoding)
            with opened("The image", image.fp) as again:  # type: ignore[attr-defined]  # Pillow may lose bits or bands.
                return to_pixels(again, *self._decoding)
        if isinstance(image, str | os.PathLike | bytes):
            with opened("The content", io.BytesIO(image)) if isinstance(image, bytes) else opened(Path(image)) as file:
                return to_pixels(file, *self._decoding)
        values = as_values(image)
        if values.min() < 0 <= (self._decoding[3] or (0,))[0]:
            raise InputError(
                "An image has negative values. Give its pixels in 0..1 or 0..255, without normalising them."
            )
        return to_pixels(array_scan("An array", values), *self._decoding)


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
