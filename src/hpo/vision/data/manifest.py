"""The list of a user's image files with their labels, splits and groups, before any file is decoded."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpo.core.errors import InputError
from hpo.vision.data.image_set import SPLITS
from hpo.vision.data.source import Annotations

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class ManifestEntry:
    path: str
    """Relative to the manifest's `root`, unless the user gave an absolute path."""
    label: str
    split: str = "train"
    group: str | None = None
    """Images of one group, such as a patient, are kept in the same split."""


@dataclass(frozen=True)
class Manifest:
    """The images that a folder or CSV file lists, and warnings about that listing."""

    root: Path
    entries: list[ManifestEntry]
    warnings: list[str]

    def files(self) -> list[str]:
        """The path of each entry, joined to `root`."""
        return [entry.path if entry.path[0] == "/" else f"{self.root}/{entry.path}" for entry in self.entries]


def annotate(path: Path, entries: list[ManifestEntry]) -> Annotations:
    """Turns manifest entries into arrays of labels and split indices. `path` is only for error messages.

    Classes are numbered in sorted order over all splits, so labels agree even if a split lacks a class.
    """
    classes = sorted({entry.label for entry in entries})
    if len(classes) < 2:
        found = f"only one class, '{classes[0]}'" if classes else "no readable image"
        nested = path.is_dir() and classes and len(Path(entries[0].path).parts) > 2 and (path / classes[0]).is_dir()
        advice = f" If the class folders are inside {path / classes[0]}, name that folder." if nested else ""
        raise InputError(f"{path} has {found}. A classifier needs images of at least two classes.{advice}")
    numbers = {name: number for number, name in enumerate(classes)}
    has_groups = any(entry.group for entry in entries)
    return Annotations(
        np.array([numbers[entry.label] for entry in entries], dtype=np.int64),
        classes,
        {split: np.flatnonzero([entry.split == split for entry in entries]) for split in SPLITS},
        [entry.group or row for row, entry in enumerate(entries)] if has_groups else None,
    )


def clean(text: str) -> str:
    """Normalises Unicode and whitespace, so that names that look the same compare equal.

    For example, macOS stores é as two code points, and pasted text may contain no-break spaces.
    """
    return " ".join(unicodedata.normalize("NFC", text).split())
