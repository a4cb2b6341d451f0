"""The user's images before they are decoded: which files, with which labels."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    path: str
    """Relative to the listing's root, unless the user gave an absolute one."""
    label: str
    split: str = "train"
    group: str | None = None


@dataclass(frozen=True)
class Listing:
    root: Path
    entries: list[Entry]
    warnings: list[str]


def clean(text: str) -> str:
    """One spelling for what looks the same: macOS stores é as two characters, other systems as one."""
    return unicodedata.normalize("NFC", text).strip()
