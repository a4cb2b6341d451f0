"""The arrays of a dataset: rows, labels, and pixels in memory or in a file."""

import math
import os
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SPLITS = ("train", "val", "test")
Rows = NDArray[np.int64]
"""A vector of integers: usually indices of images in a dataset, but also labels or counts."""
Labels = NDArray[Any]
"""A vector of class numbers or, in a multi-label set, a float32 (image, class) matrix of 0 and 1."""
Pixels = NDArray[np.uint8]
"""Images as (image, height, width, channel), or one image without the first axis."""


class PixelFile:
    """A read-only array of images, in a file that all trials share. Pickling it copies no pixels.

    The file may hold `versions` of each image, one after another. This array is then that of `version`.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], versions: int = 1, version: int = 0) -> None:
        self.path = path
        self.shape = shape
        self.versions, self._version = versions, version
        self.nbytes = int(np.prod(shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelFile, (self.path, self.shape, self.versions, self._version)

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def __getitem__(self, rows: Rows) -> Pixels:
        taken = np.empty((len(rows), *self.shape[1:]), np.uint8)
        self.read_into(taken, rows)
        return taken

    def read_into(self, images: Pixels, rows: Rows) -> None:
        """Fills `images` with those at `rows`. Other threads run meanwhile.

        Each image is one read. From a memory map, an uncached image would be a fault for each of its pages.
        """
        descriptor, size = self._descriptor, math.prod(self.shape[1:])
        offsets = ((rows * self.versions + self._version) * size).tolist()
        if hasattr(os, "posix_fadvise"):  # Lets the disk fetch all of them at once. macOS lacks it.
            for offset in offsets:
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        for image, offset in zip(images, offsets, strict=True):
            if os.preadv(descriptor, [image.data], offset) < size:
                raise OSError(f"{self.path} has been cut short. Run the command again, to decode the images anew.")


@dataclass(frozen=True)
class Uncropped:
    """Each picture as a whole, squashed to a square, for a dataset whose `pixels` hold only the centres."""

    pixels: Pixels | PixelFile
    aspect_ratios: NDArray[np.float32]
    """Each picture's width over its height."""


def class_counts(labels: Labels, classes: int) -> Rows:
    """The number of images of each class."""
    return np.count_nonzero(labels, axis=0) if labels.ndim > 1 else np.bincount(labels, minlength=classes)


def strata_of(labels: Labels) -> Rows:
    """The class to stratify each image by: its rarest label or, if it has none, the number after the last class."""
    if labels.ndim == 1:
        return labels
    rarest: Rows = (labels / np.maximum(1, labels.sum(axis=0))).argmax(axis=1)
    return np.where(labels.any(axis=1), rarest, labels.shape[1])
