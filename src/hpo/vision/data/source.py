"""The input and output types of the dataset readers: `Source` says what to read, and `DecodedImages` holds it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpo.config.datasets import HELD_OUT_FRACTION
from hpo.vision.data.image_set import MappedPixels, Pixels, Rows, Uncropped

TORCHVISION = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}

ProgressCallback = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Takes (items, their count, a title), and yields the items while showing a progress bar."""


def no_progress(items: Iterable[Any], total: int, title: str) -> Iterable[Any]:
    return items


@dataclass(frozen=True, kw_only=True)
class Source:
    """The `data` section of a sweep file, with absolute paths. Either `dataset` or `path` is set."""

    dataset: str | None = None
    root: Path | None = None
    path: Path | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    image_size: int | None = None
    resize: str | None = None
    channels: int | None = None
    val_fraction: float = HELD_OUT_FRACTION
    test_fraction: float = HELD_OUT_FRACTION
    seed: int = 0
    largest_trial_size: int = 0
    """The largest `image_size` among the sweep's parameters."""
    keep_uncropped: bool = False
    """Whether trials take random crops from the whole picture."""


@dataclass(frozen=True)
class Annotations:
    """A dataset's labels, class names and groups, and only those splits that the dataset itself defines."""

    labels: Rows
    classes: list[str]
    splits: dict[str, Rows]
    groups: Sequence[Hashable] | None = None


@dataclass(frozen=True)
class DecodedImages:
    """A dataset's pixels and annotations, before any missing validation or test split is made."""

    pixels: Pixels | MappedPixels
    annotations: Annotations
    content_digest: str
    """A hash of the original images, not of `pixels`, which may differ slightly between releases of a decoder."""
    warnings: Sequence[str] = ()
    duplicates: Sequence[Mapping[int, str]] = ()
    """Groups of identical images. Each maps row indices to file names."""
    uncropped: Uncropped | None = None
