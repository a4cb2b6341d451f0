"""A labelled, split set of equally sized images."""

import mmap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SPLITS = ("train", "val", "test")

Rows = NDArray[np.int64]
Pixels = NDArray[np.uint8]
"""(image, height, width, channel)"""

_ROWS_PER_RELEASE = 32


class MappedPixels:
    """Pixels in a file that all trials share. Pickles as its path."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path = path
        self.shape = shape
        self.nbytes = int(np.prod(shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedPixels, (self.path, self.shape)

    @cached_property
    def _map(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), self.nbytes, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        return mapped

    def __getitem__(self, rows: Rows) -> Pixels:
        whole = np.frombuffer(self._map, np.uint8).reshape(self.shape)
        taken = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for start in range(0, len(rows), _ROWS_PER_RELEASE):
            part = slice(start, start + _ROWS_PER_RELEASE)
            taken[part] = whole[rows[part]]
            # Touched pages would stay on this process's account, which would then grow with the
            # set. Released, they remain in the system's page cache for as long as there is room.
            self._map.madvise(mmap.MADV_DONTNEED)
        return taken


@dataclass(frozen=True)
class ImageSet:
    name: str
    pixels: Pixels | MappedPixels
    labels: Rows
    splits: dict[str, Rows]
    classes: list[str]
    mean: list[float]
    std: list[float]
    fingerprint: str
    """Changes with any image, label or split, but not with the place where the files lie."""
    warnings: tuple[str, ...] = ()

    @property
    def image_size(self) -> int:
        return int(self.pixels.shape[1])

    @property
    def channels(self) -> int:
        return int(self.pixels.shape[3])

    def counts(self, split: str) -> Rows:
        return np.bincount(self.labels[self.splits[split]], minlength=len(self.classes))

    def describe(self) -> str:
        sizes = ", ".join(f"{len(self.splits[split]):,} {split}" for split in SPLITS)
        colour = "grey" if self.channels == 1 else "colour"
        return f"{self.name}: {sizes}; {len(self.classes)} classes; {self.image_size} px {colour}"
