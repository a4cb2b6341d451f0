"""Takes images in every form that `Classifier.predict` accepts, and decodes them as a model's training did."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image, ImageFile
from torch import Tensor

from hpo.core.errors import InputError
from hpo.datasets.arrays import Pixels
from hpo.datasets.containers.records import as_values
from hpo.datasets.decoding import opened, to_pixels
from hpo.datasets.readers.listing import list_files
from hpo.datasets.scans import array_scan
from hpo.models.card import ModelCard
from hpo.storage.folder import StrPath

Picture = StrPath | bytes | Image.Image | NDArray[Any] | Tensor
"""An image file's path or bytes, a PIL image, or pixels in 0..255 or 0..1 with their channels first or last."""
Pictures = Picture | Iterable[Picture]


def each_picture(images: Any, card: ModelCard) -> Iterator[Any]:
    """Each image among `images`, with the folders among them listed."""
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        listing = list_files(Path(images))
        if not listing.images:
            raise InputError(f"{images} holds no images. Name image files, or a folder that has some.")
        yield from (listing.root / image for image in listing.images)
    elif isinstance(images, str | os.PathLike | bytes | Image.Image):
        yield images
    elif not isinstance(images, Iterable) or isinstance(images, Mapping) or hasattr(images, "columns"):
        raise InputError(
            f"A {type(images).__name__} is no image. Give a path, a folder, a file's bytes, a PIL image, an array or a "
            "tensor, or several of those."
        )
    elif _is_one_image(getattr(images, "shape", ()), card):
        yield images
    else:
        for each in images:
            yield from [each] if hasattr(each, "ndim") else each_picture(each, card)


def _is_one_image(shape: tuple[int, ...], card: ModelCard) -> bool:
    """Two axes may also be flattened images, and three a batch of grey ones, unless the model chooses among bands."""
    if len(shape) == 2:
        return shape[1] != (card.decoded_size or card.image_size) ** 2
    return len(shape) == 3 and (shape[2] in (1, 3, 4) or shape[0] == card.channels or card.bands is not None)


def square_of(image: Any, card: ModelCard) -> Pixels:
    size = card.decoded_size or card.image_size
    decode = partial(
        to_pixels, size=size, channels=card.channels, resize=card.resize, levels=card.levels, bands=card.bands
    )
    if isinstance(image, ImageFile.ImageFile) and image.format in ("PNG", "TIFF", "PPM") and _is_unread(image):
        with opened("The image", image.fp) as again:  # Pillow would lose some of their bits or bands.
            return decode(again)
    if isinstance(image, Image.Image):
        return decode(image.copy())  # Without a copy, the caller's image would shrink if it is a JPEG not yet loaded.
    if isinstance(image, str | os.PathLike | bytes):
        with opened("The content", io.BytesIO(image)) if isinstance(image, bytes) else opened(Path(image)) as file:
            return decode(file)
    values = as_values(image, is_deep=card.levels is not None and (card.levels[0] < 0 or card.levels[1] > 255))
    if values.min() < 0 <= (card.levels[0] if card.levels else 0):
        raise InputError("An image has negative values. Give its pixels in 0..1 or 0..255, without normalising them.")
    return decode(array_scan("An array", values))


def _is_unread(image: ImageFile.ImageFile) -> bool:
    return bool(image.tile and image.fp and image.tell() == 0)
