"""`ImageSet`, a dataset that is ready for training, and `PixelFile`, its pixel array when kept on disk."""

import math
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from hpo.datasets.inventory import Inventory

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


@dataclass(frozen=True)
class ImageSet:
    """Equally sized square images, with their labels, train/val/test splits and normalisation statistics."""

    name: str
    pixels: Pixels | PixelFile
    labels: Labels
    splits: dict[str, Rows]
    classes: list[str]
    mean: list[float]
    std: list[float]
    fingerprint: str
    """A hash that changes with any image, label or split, but not when the files are moved."""
    warnings: tuple[str, ...] = ()
    resize: str = "squash"
    pixels_digest: str = ""
    """A hash of what decides `pixels`, which does not depend on the labels or the splits."""
    uncropped: Uncropped | None = None
    levels: tuple[float, float] | None = None
    """The values that became black and white, if some images have more than 8 bits."""
    bands: list[int] | None = None
    score_warnings: tuple[str, ...] = ()
    """What anyone who reads a score on these splits should know. `warnings` are about reading the files."""
    test_was_cut: bool = False
    """Whether the test split was held out from the dataset's training images."""
    copies: Rows | None = None
    """A number for each image, which it shares with its copies."""
    related: Rows | None = None
    """A number for each image, which it shares with its copies, its other shots and the rest of its group."""
    tests_for_shots: bool = False
    """Whether other shots may lie in different splits, so that the test has to leave them out."""
    group_pattern: str | None = None
    """The pattern by which the paths name groups, if it was found there and is not in the sweep file."""
    folds: Sequence[Rows] = ()
    """The training and validation images, divided for cross-validation."""
    inventory: "Inventory | None" = None

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim > 1

    @property
    def image_size(self) -> int:
        return int(self.pixels.shape[1])

    @property
    def channels(self) -> int:
        return int(self.pixels.shape[3])

    def label_of(self, row: int) -> str:
        """The name of an image's class, or those of its classes with bars between them."""
        label = self.labels[row]
        return "|".join(compress(self.classes, label)) if self.multi_label else self.classes[label]

    def validated_on(self, fold: int) -> "ImageSet":
        """These images with one fold as the validation split, and the other folds for training."""
        train = np.setdiff1d(np.concatenate(self.folds), self.folds[fold])
        return replace(self, splits=self.splits | {"train": train, "val": self.folds[fold]})

    def counts(self, split: str) -> Rows:
        """The number of images of each class in a split."""
        return class_counts(self.labels[self.splits[split]], len(self.classes))

    def describe(self) -> str:
        sizes = ", ".join(f"{len(self.splits[split]):,} {split}" for split in SPLITS)
        colour = "grey" if self.channels == 1 else "colour"
        classes = f"{len(self.classes)} classes{', multi-label' * self.multi_label}"
        levels = ", from levels {:g} to {:g}".format(*self.levels) if self.levels else ""
        return f"{self.name}: {sizes}; {classes}; {self.image_size} px {colour}{levels}"


def class_counts(labels: Labels, classes: int) -> Rows:
    """The number of images of each class."""
    return np.count_nonzero(labels, axis=0) if labels.ndim > 1 else np.bincount(labels, minlength=classes)


def strata_of(labels: Labels) -> Rows:
    """The class to stratify each image by: its rarest label or, if it has none, the number after the last class."""
    if labels.ndim == 1:
        return labels
    rarest: Rows = (labels / np.maximum(1, labels.sum(axis=0))).argmax(axis=1)
    return np.where(labels.any(axis=1), rarest, labels.shape[1])
