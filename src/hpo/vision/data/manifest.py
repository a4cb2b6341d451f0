"""The user's images before they are decoded: which files, with which labels."""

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
    """Relative to the listing's root, unless the user gave an absolute one."""
    label: str
    split: str = "train"
    group: str | None = None


@dataclass(frozen=True)
class Manifest:
    root: Path
    entries: list[ManifestEntry]
    warnings: list[str]

    def files(self) -> list[str]:
        return [entry.path if entry.path[0] == "/" else f"{self.root}/{entry.path}" for entry in self.entries]


def annotate(path: Path, entries: list[ManifestEntry]) -> Annotations:
    """Numbers the classes by name, so that a split may lack some."""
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
    """One spelling for what looks the same: macOS stores é as two characters, and pasted spaces may be no-break."""
    return " ".join(unicodedata.normalize("NFC", text).split())
