"""Small pictures of a dataset's images, as the text that a page embeds."""

import base64
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from hpo.datasets.decoding import from_array
from hpo.datasets.image_set import ImageSet

if TYPE_CHECKING:
    from hpo.vision.audit.suspects import Suspect

THUMBNAIL_SIDE = 128


def thumbnail(images: ImageSet, row: int) -> str:
    image = from_array(images.pixels[np.array([row])][0])
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return as_jpeg(image)


def as_jpeg(image: Image.Image) -> str:
    """In base64."""
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(content.getvalue()).decode()


def with_pictures(images: ImageSet, suspects: Iterable["Suspect"], most: int) -> dict[str, Any]:
    """What a page shows of an audit: the `counts` by problem, and as `suspects` the first `most` of each problem.

    Copies share the number in `picture`.
    """
    counts, shown = Counter[str](), []
    for suspect in suspects:
        counts[suspect.problem] += 1
        if counts[suspect.problem] <= most:
            picture = {"label": images.label_of(suspect.row), "jpeg": thumbnail(images, suspect.row)}
            copies = suspect.row if images.copies is None else int(images.copies[suspect.row])
            shown.append(asdict(suspect) | picture | {"picture": copies})
    return {"counts": dict(counts), "suspects": shown}
