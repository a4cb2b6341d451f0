"""`Source` says which images to read, and `Annotations` holds their labels, splits and groups."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hpo.config.datasets import HELD_OUT_FRACTION
from hpo.datasets.arrays import Labels, Rows

if TYPE_CHECKING:
    from hpo.config.settings import Data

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
    further: Sequence["Data"] = ()
    """The paths after the first, each as a section of its own."""
    splits: Mapping[str, Sequence[str]] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    leave_out: Path | None = None
    relabel: Path | None = None
    images: Sequence[str] = ()
    groups: Sequence[str] = ()
    join: Sequence[str] = ()
    sheet: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """The headers of the path, split and group columns."""
    label_columns: Sequence[str] = ()
    split_values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    multi_label: bool = False
    is_single_label: bool = False
    """Whether the sweep file says so, with `multi_label: false`."""
    label_separator: str | None = None
    skip_unlabelled: bool = False
    class_names: Mapping[str, str] = field(default_factory=dict)
    levels: tuple[float, float] | Literal["full"] | None = None
    """None measures them, and `full` takes the whole range of each image's format."""
    bands: Sequence[int] = ()
    image_size: int | None = None
    resize: str = "squash"
    channels: int | None = None
    val_fraction: float = HELD_OUT_FRACTION
    test_fraction: float = HELD_OUT_FRACTION
    seed: int = 0
    duplicates: str = "group"
    known_classes: Collection[str] = ()
    """Those that the sweep or the model has already. A folder of such a name is a class, even if the name is `test`."""
    largest_trial_size: int = 0
    """The largest `image_size` among the sweep's parameters."""
    keep_uncropped: bool = False
    """Whether trials take random crops from the whole picture."""
    train_on_all: bool = False
    """Whether every labelled image is for training, whichever split the dataset puts it in."""


@dataclass(frozen=True)
class Annotations:
    """A dataset's labels, class names and groups, and only those splits that the dataset itself defines."""

    labels: Labels
    classes: list[str]
    splits: dict[str, Rows]
    groups: Sequence[Hashable] | None = None
