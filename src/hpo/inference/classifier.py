"""Loads a trained model, and classifies images with the same preprocessing as in validation."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from io import BytesIO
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
from hpo.datasets.arrays import Pixels
from hpo.datasets.decoding import UnreadableImageError, opened, to_square, upright
from hpo.datasets.duplicates import PixelKeys
from hpo.datasets.parallel import read_in_parallel
from hpo.datasets.signatures import thumbnail
from hpo.datasets.source import ProgressCallback, no_progress
from hpo.devices.backend_flags import true_fp32
from hpo.inference.calibration import Temperature
from hpo.inference.decision import Decide
from hpo.inference.familiarity import Familiarity
from hpo.inference.heat_maps import heat_map, overlay
from hpo.inference.model_folder import StoredModel
from hpo.inference.onnx_file import open_session
from hpo.inference.pictures import Picture, Pictures, each_picture, square_of
from hpo.inference.resizing import resized
from hpo.inference.scores import predictions_of
from hpo.models.backbones.layers import heads
from hpo.models.card import FAMILIARITY, ModelCard, network_tensors, with_prefix
from hpo.models.losses import probabilities_of
from hpo.models.network import Normalise, build_network

_BATCH_SIZE = 64
_SMALLEST_HEAT_MAP = 224


@dataclass(frozen=True)
class Prediction:
    """The class of one image, and its probability. It is the most probable one, unless the model has a rule."""

    label: str
    probability: float
    unfamiliar: bool | None = field(default=None, kw_only=True)
    """Whether the image is unlike the training images, so that its label is a guess. None for a model of hpo 0.2."""
    unsure: bool | None = field(default=None, kw_only=True)
    """Whether a person should look at the image. None unless the model was exported with a promised accuracy."""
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

    Attributes:
        classes: The class names, in the order of the logits.
        image_size: The side, in pixels, of the square to which images are scaled.
        channels: 1 for grey input, 3 for colour.
        thresholds: For a multi-label model, the probability from which an image has each class. Else None.
        decision: The rule of `export --recall` or `--accuracy`, which `predict` follows. Else None.
        module: The network in eval mode, with input normalisation and calibration. An int8 export predicts with its
            ONNX file instead.

    Example:
        >>> classifier = hpo.load_model("model/")
        >>> classifier.module.to("cuda")  # Optional: predictions run on the module's device.
        >>> classifier.predict(["a.jpg", "b.jpg"])
    """

    def __init__(self, stored: StoredModel) -> None:
        card = stored.card
        network = build_network(card, stored.assets())
        weights = stored.tensors(safetensors.torch.load_file)
        if any(tensor.isnan().any() for tensor in weights.values()):  # A file of format 1 has no checksum to show that.
            raise InputError(f"{stored.weights} is damaged: some weights are NaN. Export or copy it again.")
        self._familiarity = Familiarity.from_tensors(with_prefix(weights, FAMILIARITY))
        try:
            network.load_state_dict(network_tensors(weights), strict=stored.base_weights is None)
        except RuntimeError as error:
            raise InputError(
                f"{stored.weights} does not fit the network that {card.config['model']} builds here. Use the code and "
                f"the library versions that it was trained with. {' '.join(str(error).split())[:300]}"
            ) from None
        self._card, self.thresholds, self.decision = card, card.thresholds, card.decision
        self.classes, self.image_size, self.channels = card.classes, card.image_size, card.channels
        self.module = calibrated_module(network, card)
        self._int8 = open_session(stored.int8_file) if stored.int8_file else None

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
            [Prediction(label='cat', probability=0.75, unfamiliar=False, unsure=None), Prediction(label='dog', ...)]
        """
        paths: list[str | None] = []

        def decode(image: Any) -> Pixels:
            paths.append(str(image) if isinstance(image, str | os.PathLike) else None)
            return square_of(image, self._card)

        predictions = self._predictions(self._outputs(map(decode, each_picture(images, self._card))))
        return [replace(each, path=path) for each, path in zip(predictions, paths, strict=True)]

    def records(
        self, files: Sequence[str | bytes], *, top: int = 0, progress: ProgressCallback = no_progress
    ) -> list[dict[str, Any]]:
        """Classifies files as `hpo predict` and the served model do. One that cannot be read costs only its own record.

        Args:
            files: The paths or the contents of image files.
            top: Adds `top`, a list of that many of the most probable classes, each with its `label` and `probability`.
            progress: Takes the images, their number and a title, and yields the images.

        Returns:
            For each file, the fields of its `Prediction` that apply to this model, or else only an `error`.

        Example:
            >>> classifier.records(["a.jpg", "notes.txt"])
            [{'label': 'cat', 'probability': 0.75, 'unfamiliar': False}, {'error': 'notes.txt is not a JPEG, ...'}]
        """
        outputs, unreadable = self._outputs_of_files(files, progress)
        best = self._probabilities(outputs.logits).topk(min(top, len(self.classes)))
        records = []
        for prediction, probabilities, numbers in zip(self._predictions(outputs), *best, strict=True):
            record: dict[str, Any] = {"label": prediction.label, "probability": prediction.probability}
            if isinstance(prediction, MultiLabelPrediction):
                record["labels"] = prediction.labels
            if top:
                pairs = zip(numbers.tolist(), probabilities.tolist(), strict=True)
                record["top"] = [{"label": self.classes[number], "probability": each} for number, each in pairs]
            record["unfamiliar"] = prediction.unfamiliar
            records.append(record | ({"unsure": prediction.unsure} if self._card.can_be_unsure else {}))
        for position, reason in sorted(unreadable.items()):
            records.insert(position, {"error": reason})
        return records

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
                inputs = self._input(pixels)
                if self._int8 is None or self._familiarity.by_features:
                    logits = self.module(inputs).cpu()
            rows.append(logits if self._int8 is None else self._int8_logits(inputs))
            unfamiliar += self._familiarity.is_unfamiliar(pixels, features[0] if features else None)
        return Outputs(torch.cat(rows), unfamiliar)

    def _int8_logits(self, inputs: Tensor) -> Tensor:
        """One image at a time, since the file scales its integers to the whole batch."""
        assert self._int8 is not None
        images = inputs.float().cpu().contiguous().numpy()
        return torch.from_numpy(np.concatenate([self._int8.run(["logits"], {"pixels": [each]})[0] for each in images]))

    def _outputs_of_files(
        self, files: Sequence[str | bytes], progress: ProgressCallback, keys: PixelKeys | None = None
    ) -> tuple[Outputs, dict[int, str]]:
        """The outputs for the readable files, and the fault of each other file by its position.

        Each readable image is also added to `keys`.
        """
        unreadable, card = {}, self._card
        size = card.decoded_size or card.image_size

        def pixels_or_fault(file: str | bytes) -> tuple[Pixels, Pixels]:
            try:
                with opened(Path(file)) if isinstance(file, str) else opened("The content", BytesIO(file)) as encoded:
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
        _, labels, is_unsure = Decide(self.decision, self.classes)(outputs.logits)
        predictions = [
            Prediction(self.classes[label], float(row[label]), unfamiliar=is_unfamiliar)
            for label, row, is_unfamiliar in zip(labels.tolist(), probabilities, outputs.unfamiliar, strict=True)
        ]
        if self._card.can_be_unsure:
            return [replace(each, unsure=mark) for each, mark in zip(predictions, is_unsure.tolist(), strict=True)]
        if self.thresholds is None:
            return predictions
        given = (list(compress(self.classes, row)) for row in predictions_of(probabilities.numpy(), self.thresholds))
        return [MultiLabelPrediction(labels=own, **vars(each)) for each, own in zip(predictions, given, strict=True)]


def calibrated_module(network: nn.Module, card: ModelCard) -> nn.Module:
    """Maps (batch, channels, image_size, image_size) pixels in 0..255 to logits."""
    return nn.Sequential(Normalise(card), network, Temperature(card.temperature)).eval()


def _keep_input(kept: list[Tensor], layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    kept.append(arguments[0])
