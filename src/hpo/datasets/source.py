"""The input and output types of the dataset readers: `Source` says what to read, and `DecodedImages` holds it."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hpo.config.datasets import HELD_OUT_FRACTION
from hpo.datasets.image_set import Labels, PixelFile, Pixels, Rows, Uncropped

if TYPE_CHECKING:
    from hpo.config.settings import Data
    from hpo.datasets.duplicates import ImageKeys
    from hpo.datasets.manifest import Manifest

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

    @classmethod
    def of(cls, data: "Data", folder: Path) -> "Source":
        """`folder` is the one from which relative paths start.

        An archive, or another file with images inside, is unpacked into the cache. `path` is then the folder there.
        """
        from hpo.datasets.containers.archives import is_archive
        from hpo.datasets.containers.records import TABLE
        from hpo.datasets.containers.unpacking import unpacked

        keys: dict[str, Any] = data.model_dump(exclude={"folds"})
        keys |= {
            "path": data.first_path,
            "further": [
                each.model_copy(update={"path": os.path.normpath(folder / Path(str(each.path)).expanduser())})
                for each in data.further_sources()
            ],
            "splits": data.splits.model_dump(exclude_defaults=True),
            "split_values": data.split_values.model_dump(exclude_defaults=True),
            "images": list(map(os.path.normpath, data.images)),
            "columns": data.columns.model_dump(exclude_none=True, exclude={"label"}),
            "label_columns": data.columns.label,
            "multi_label": data.is_multi_label,
            "is_single_label": data.multi_label is False,
            "resize": data.resize or cls.resize,
            "duplicates": data.duplicates or cls.duplicates,
        }
        for key in ("root", "path", "leave_out", "relabel"):
            keys[key] = folder / Path(keys[key]).expanduser() if keys[key] else None
        given, keys["path"] = keys["path"], keys["path"] and unpacked(keys["path"])
        if keys["path"] != given and not keys["splits"] and not is_archive(given):
            keys |= {"splits": {"train": [TABLE]}, "skip_unlabelled": True}  # The table that unpacking has written.
        return cls(**keys)


@dataclass(frozen=True)
class Annotations:
    """A dataset's labels, class names and groups, and only those splits that the dataset itself defines."""

    labels: Labels
    classes: list[str]
    splits: dict[str, Rows]
    groups: Sequence[Hashable] | None = None


@dataclass(frozen=True)
class DecodedImages:
    """A dataset's pixels and annotations, before any missing validation or test split is made."""

    pixels: Pixels | PixelFile
    annotations: Annotations
    content_digest: str
    """A hash of the original images, not of `pixels`, which may differ slightly between releases of a decoder."""
    keys: "ImageKeys"
    manifest: "Manifest | None" = None
    """The file of each row. A built-in set has none."""
    warnings: Sequence[str] = ()
    uncropped: Uncropped | None = None
    levels: tuple[float, float] | None = None


class ShotsUncheckedError(Exception):
    """The images cannot be searched for other shots. The message completes "They could not be checked, since"."""


ShotFinder = Callable[[DecodedImages, str], Rows]
"""Takes the images and a hash of their pixels, and gives a number for each that it shares with its other shots."""
