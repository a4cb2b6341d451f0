"""Loads a trained model, and classifies images with the same preprocessing as in validation."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from hpo.core.errors import InputError
from hpo.storage.folder import StrPath
from hpo.vision.data.augment import augment, resized
from hpo.vision.data.decoding import opened, to_pixels
from hpo.vision.data.image_set import Pixels
from hpo.vision.inference.model_folder import StoredModel, found_model
from hpo.vision.network import Normalise, build_network

Picture = StrPath | bytes | Image.Image
"""An image file's path, an image file's bytes, or a PIL image."""
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Prediction:
    """The most probable class of one image, and its softmax probability."""

    label: str
    probability: float


class Classifier:
    """A trained image classifier with its preprocessing. Get one from `hpo.load_model`.

    Args:
        stored: The model's weights file and card.

    Attributes:
        classes: The class names, in the order of the logits.
        image_size: The side, in pixels, of the square to which images are scaled.
        channels: 1 for grey input, 3 for colour.
        module: The network in eval mode, with input normalisation.

    Example:
        >>> classifier = hpo.load_model("model/")
        >>> classifier.module.to("cuda")  # Optional: predictions run on the module's device.
        >>> classifier.predict(["a.jpg", "b.jpg"])
    """

    def __init__(self, stored: StoredModel) -> None:
        card = stored.card
        network = build_network(card, stored.assets())
        weights = safetensors.torch.load_file(stored.weights)
        if any(tensor.isnan().any() for tensor in weights.values()):  # A file of format 1 has no checksum to show that.
            raise InputError(f"{stored.weights} is damaged: some weights are NaN. Export or copy it again.")
        try:
            network.load_state_dict(weights, strict=stored.base_weights is None)
        except RuntimeError as error:
            raise InputError(
                f"{stored.weights} does not fit the network that {card.config['model']} builds here. Use the code and "
                f"the library versions that it was trained with. {' '.join(str(error).split())[:300]}"
            ) from None
        self._decoding = card.decoded_size or card.image_size, card.channels, card.resize
        self.classes, self.image_size, self.channels = card.classes, card.image_size, card.channels
        self.module: nn.Module = nn.Sequential(Normalise(card), network).eval()
        """Maps (batch, channels, image_size, image_size) pixels in 0..255 to logits."""

    @torch.no_grad()
    def probabilities(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Computes the probability of every class for each image.

        Args:
            images: One image or an iterable of images. Each is a path, a file's bytes or a PIL image, of any size.

        Returns:
            A CPU tensor with a row for each image, and a column for each of `classes`.

        Raises:
            HpoError: An image file cannot be read.

        Example:
            >>> row = classifier.probabilities("a.jpg")[0]
            >>> dict(zip(classifier.classes, row.tolist()))
            {'cat': 0.75, 'dog': 0.25}
        """
        waiting = iter([images] if isinstance(images, str | os.PathLike | bytes | Image.Image) else images)
        device = next(self.module.buffers()).device
        rows = [torch.empty(0, len(self.classes))]
        while batch := [self._pixels(image) for image in islice(waiting, _BATCH_SIZE)]:
            pixels = resized(torch.from_numpy(np.stack(batch)).to(device), self.image_size)
            rows.append(self.module(augment(pixels, "none")).softmax(dim=1).cpu())
        return torch.cat(rows)

    def predict(self, images: Picture | Iterable[Picture]) -> list[Prediction]:
        """Finds the most probable class of each image.

        Args:
            images: One image or an iterable of images. Each is a path, a file's bytes or a PIL image, of any size.

        Returns:
            A `Prediction` for each image, in order. A single image gives a list of one.

        Raises:
            HpoError: An image file cannot be read.

        Example:
            >>> classifier.predict(["a.jpg", "b.jpg"])
            [Prediction(label='cat', probability=0.75), Prediction(label='dog', probability=0.98)]
        """
        probabilities, labels = (column.tolist() for column in self.probabilities(images).max(dim=1))
        return [Prediction(self.classes[label], p) for label, p in zip(labels, probabilities, strict=True)]

    def _pixels(self, image: Picture) -> Pixels:
        if isinstance(image, Image.Image):
            # Without a copy, `to_pixels` would shrink the caller's image if that is a JPEG not yet loaded.
            return to_pixels(image.copy(), *self._decoding)
        with opened("The content", io.BytesIO(image)) if isinstance(image, bytes) else opened(Path(image)) as file:
            return to_pixels(file, *self._decoding)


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
        [Prediction(label='cat', probability=0.75)]
    """
    with found_model(place) as stored:
        return Classifier(stored)
