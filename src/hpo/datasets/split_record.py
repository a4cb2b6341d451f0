"""The record of which images a model was trained, validated and tested on. A sweep keeps one, and so does an export."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from hpo.core.errors import InputError
from hpo.datasets.arrays import SPLITS, Rows
from hpo.datasets.duplicates import ImageKeys
from hpo.datasets.signatures import find_copies_among
from hpo.storage.checksum import BLANK_CHECKSUM, matches_checksum, with_checksum
from hpo.storage.files import read_header

_DIGEST_KEY, _NOTES_KEY = "hpo.images", "hpo.notes"
_NOTES = ("unchecked", "too_alike", "group_patterns", "withholds_groups")
NOT_SEARCHED = "the sweep began before hpo looked for them"


@dataclass(frozen=True)
class SplitRecord:
    content_digest: str
    """That of all the image files."""
    keys: ImageKeys
    copies: Rows
    """A number for each image, which it shares with its copies. Another version of a decoder may decide a close case
    otherwise, and that must not change the split of a sweep that continues."""
    shots: Rows
    """Likewise for its copies, its other shots and its lookalikes, whatever their labels."""
    splits: dict[str, Rows]
    unchecked: str | None = NOT_SEARCHED
    """Why `shots` has only what the signatures found, if the search for other shots was not made."""
    too_alike: int = 0
    """The images that seem to be shots of one scene, but are too much of their class to be kept to one split."""
    group_patterns: Sequence[str] = ()
    """Those by which paths name groups."""
    withholds_groups: bool = False
    """Whether the images had groups, or the names of augmented copies, which `keys` does not give."""

    def to_bytes(self) -> bytes:
        arrays = {**vars(self.keys), "copies": self.copies, "shots": self.shots, **self.splits}
        notes = json.dumps({name: getattr(self, name) for name in _NOTES})
        header = {_DIGEST_KEY: self.content_digest, _NOTES_KEY: notes, **BLANK_CHECKSUM}
        return with_checksum(safetensors.numpy.save(arrays, header))

    @classmethod
    def read(cls, path: Path) -> "SplitRecord":
        header = read_header(path) or {}
        if _DIGEST_KEY not in header or not matches_checksum(path, header):
            raise InputError(f"{path} is damaged. Running its sweep again restores it, and then exporting does.")
        arrays = safetensors.numpy.load_file(path)
        arrays = {
            "labels": np.zeros_like(arrays["pixels"]),
            "shots": arrays["copies"],
        } | arrays  # Format 3 has neither.
        keys = ImageKeys(**{field.name: arrays[field.name] for field in fields(ImageKeys)})
        splits, notes = {split: arrays[split] for split in SPLITS}, json.loads(header.get(_NOTES_KEY, "{}"))
        return cls(header[_DIGEST_KEY], keys, arrays["copies"], arrays["shots"], splits, **notes)

    def without_names(self) -> "SplitRecord":
        """The record for an export. It has nothing that was made from a name: an id is easily guessed from its hash."""
        none = np.zeros_like(self.keys.groups)
        had_groups = self.withholds_groups or bool(self.keys.groups.any() or self.keys.sources.any())
        keys = replace(self.keys, groups=none, sources=none)
        return replace(self, keys=keys, group_patterns=(), withholds_groups=had_groups)

    def with_seen(self, test_rows: Sequence[int]) -> "SplitRecord":
        """The record of a model that has seen other shots of these test images, which thus count as trained on."""
        seen = np.array(test_rows, np.int64)
        moved = {"train": np.union1d(self.splits["train"], seen), "test": np.setdiff1d(self.splits["test"], seen)}
        return replace(self, splits=self.splits | moved)

    def has_any(self, others: ImageKeys) -> bool:
        """Whether any of the `others` is one of these very images."""
        return bool(np.isin(others.pixels, self.keys.pixels).any())

    def overlap(self, others: ImageKeys) -> dict[str, NDArray[np.bool_]]:
        """For each split, a mask of the `others` that are in it, or are a copy or in the group of an image in it.

        Each of the `others` is judged by itself. A lookalike with another label is no copy.
        """
        keys = self.keys
        _, one_of_each, picture_of = np.unique(keys.pixels, return_index=True, return_inverse=True)
        similar = find_copies_among(others.signatures, keys.signatures[one_of_each])
        masks = {}
        for split, rows in self.splits.items():
            mask = np.isin(others.pixels, keys.pixels[rows])
            for own, given in ((keys.groups, others.groups), (keys.sources, others.sources)):
                mask |= (given != 0) & np.isin(given, own[rows])
            labelled = set(zip(picture_of[rows].tolist(), keys.labels[rows].tolist(), strict=True))
            for other, picture in similar.tolist():
                mask[other] |= (picture, int(others.labels[other])) in labelled or (picture, 0) in labelled
            masks[split] = mask
        return masks
