"""The record of which images a model was trained, validated and tested on. A sweep keeps one, and so does an export."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from hpo.core.errors import InputError
from hpo.datasets.duplicates import ImageKeys
from hpo.datasets.image_set import SPLITS, Rows
from hpo.storage.checksum import BLANK_CHECKSUM, matches_checksum, with_checksum
from hpo.storage.files import read_header

_DIGEST_KEY = "hpo.images"


@dataclass(frozen=True)
class SplitRecord:
    content_digest: str
    """That of all the image files."""
    keys: ImageKeys
    copies: Rows
    """`keys.copies()` as it was when the sweep began. Another version of a decoder may decide a close case otherwise,
    and that must not change the split of a sweep that continues."""
    splits: dict[str, Rows]

    def to_bytes(self) -> bytes:
        arrays = {**vars(self.keys), "copies": self.copies, **self.splits}
        return with_checksum(safetensors.numpy.save(arrays, {_DIGEST_KEY: self.content_digest, **BLANK_CHECKSUM}))

    @classmethod
    def read(cls, path: Path) -> "SplitRecord":
        header = read_header(path) or {}
        if _DIGEST_KEY not in header or not matches_checksum(path, header):
            raise InputError(f"{path} is damaged. Running its sweep again restores it, and then exporting does.")
        arrays = safetensors.numpy.load_file(path)
        keys = ImageKeys(**{field.name: arrays[field.name] for field in fields(ImageKeys)})
        return cls(header[_DIGEST_KEY], keys, arrays["copies"], {split: arrays[split] for split in SPLITS})

    def has_any(self, others: ImageKeys) -> bool:
        """Whether any of the `others` is one of these very images."""
        return bool(np.isin(others.pixels, self.keys.pixels).any())

    def overlap(self, others: ImageKeys) -> dict[str, NDArray[np.bool_]]:
        """For each split, a mask of the `others` that are in it, or are a copy or in the group of an image in it."""
        together = self.keys + others
        related = together.related(together.copies())
        return {split: np.isin(related[len(self.copies) :], related[rows]) for split, rows in self.splits.items()}
