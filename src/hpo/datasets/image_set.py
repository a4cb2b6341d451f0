"""`ImageSet`, a dataset that is ready for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from hpo.datasets.arrays import SPLITS, Labels, PixelFile, Pixels, Rows, Uncropped, class_counts
from hpo.datasets.inventory import Inventory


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
    inventory: Inventory | None = None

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
