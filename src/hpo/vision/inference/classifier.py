"""A trained model, ready for images."""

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

from hpo.storage.folder import StrPath
from hpo.vision.data.augment import augment
from hpo.vision.data.decoding import opened, to_pixels
from hpo.vision.data.image_set import Pixels
from hpo.vision.inference.model_folder import StoredModel, find_model
from hpo.vision.network import Normalise, build_network

Picture = StrPath | bytes | Image.Image
"""An image file's path, its content, or an open image."""
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Prediction:
    label: str
    probability: float


class Classifier:
    def __init__(self, stored: StoredModel) -> None:
        card = stored.card
        network = build_network(card, stored.assets())
        network.load_state_dict(safetensors.torch.load_file(stored.weights))
        self.classes, self.image_size, self.channels = card.classes, card.image_size, card.channels
        self.module: nn.Module = nn.Sequential(Normalise(card), network).eval()
        """From (batch, channels, image_size, image_size) pixels in 0..255 to logits. It may be moved to a GPU."""

    @torch.no_grad()
    def probabilities(self, images: Picture | Iterable[Picture]) -> Tensor:
        """One row for each image, and one column for each of `classes`."""
        waiting = iter([images] if isinstance(images, str | os.PathLike | bytes | Image.Image) else images)
        device = next(self.module.buffers()).device
        rows = [torch.empty(0, len(self.classes))]
        while batch := [self._pixels(image) for image in islice(waiting, _BATCH_SIZE)]:
            pixels = torch.from_numpy(np.stack(batch)).to(device)
            rows.append(self.module(augment(pixels, "none")).softmax(dim=1).cpu())
        return torch.cat(rows)

    def predict(self, images: Picture | Iterable[Picture]) -> list[Prediction]:
        probabilities, labels = (column.tolist() for column in self.probabilities(images).max(dim=1))
        return [Prediction(self.classes[label], p) for label, p in zip(labels, probabilities, strict=True)]

    def _pixels(self, image: Picture) -> Pixels:
        if isinstance(image, Image.Image):
            # A copy, since a JPEG that is not loaded yet would be left at a reduced size.
            return to_pixels(image.copy(), self.image_size, self.channels)
        with opened("The content", io.BytesIO(image)) if isinstance(image, bytes) else opened(Path(image)) as file:
            return to_pixels(file, self.image_size, self.channels)


def load_model(place: StrPath) -> Classifier:
    """Loads a sweep's winner, an exported folder or a checkpoint. A user's builder in it is run as code."""
    return Classifier(find_model(place))
