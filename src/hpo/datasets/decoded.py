"""`DecodedImages`, which the readers give and from which the splits are cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hpo.datasets.arrays import PixelFile, Pixels, Rows, Uncropped
from hpo.datasets.duplicates import ImageKeys
from hpo.datasets.manifest import Manifest
from hpo.datasets.source import Annotations


@dataclass(frozen=True)
class DecodedImages:
    """A dataset's pixels and annotations, before any missing validation or test split is made."""

    pixels: Pixels | PixelFile
    annotations: Annotations
    content_digest: str
    """A hash of the original images, not of `pixels`, which may differ slightly between releases of a decoder."""
    keys: ImageKeys
    manifest: Manifest | None = None
    """The file of each row. A built-in set has none."""
    warnings: Sequence[str] = ()
    uncropped: Uncropped | None = None
    levels: tuple[float, float] | None = None


class ShotsUncheckedError(Exception):
    """The images cannot be searched for other shots. The message completes "They could not be checked, since"."""


ShotFinder = Callable[[DecodedImages, str], Rows]
"""Takes the images and a hash of their pixels, and gives a number for each that it shares with its other shots."""
