"""What a sweep asks for, and what a reader of images gives back."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpo.vision.data.image_set import MappedPixels, Pixels, Rows

SAMPLE = "fashion_mnist_sample"
TORCHVISION = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}
DATASETS = (SAMPLE, *TORCHVISION)

ProgressCallback = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Wraps (items, their count, a title) in a progress bar."""


def no_progress(items: Iterable[Any], total: int, title: str) -> Iterable[Any]:
    return items


@dataclass(frozen=True, kw_only=True)
class Source:
    """The sweep file's `data`, with absolute paths."""

    dataset: str | None = None
    root: Path | None = None
    path: Path | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    image_size: int | None = None
    channels: int | None = None
    val_fraction: float = 0.15
    test_fraction: float = 0.15
    seed: int = 0


@dataclass(frozen=True)
class Annotations:
    """What is known of images without looking at them, with only the splits that came with them."""

    labels: Rows
    classes: list[str]
    splits: dict[str, Rows]
    groups: Sequence[Hashable] | None = None


@dataclass(frozen=True)
class Labelled:
    pixels: Pixels | MappedPixels
    annotations: Annotations
    content_digest: str
    """Of the originals, since another release of a decoder may give slightly different pixels."""
    warnings: Sequence[str] = ()
    duplicates: Sequence[Mapping[int, str]] = ()
    """Sets of identical images, each as file names by row."""
