"""The list of a user's image files with their labels, splits and groups, before any file is decoded."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hpo.core.errors import InputError
from hpo.datasets.arrays import SPLITS, Labels
from hpo.datasets.cache import cache_folder
from hpo.datasets.source import Annotations

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
INIT_ADVICE = "`hpo init` works out the keys of `data` for many layouts."
_UNPACKED = r"/unpacked/places/[0-9a-f]{16}(?=/)"


@dataclass(frozen=True, slots=True)
class ManifestEntry:
    path: str
    """Relative to the manifest's `root`, unless the user gave an absolute path."""
    labels: tuple[str, ...]
    """Exactly one, unless the dataset is multi-label."""
    split: str = "train"
    group: str | None = None
    """Images of one group, such as a patient, are kept in the same split."""


@dataclass(frozen=True)
class Manifest:
    """The images that a folder or a table lists, and warnings about that listing."""

    root: Path
    entries: list[ManifestEntry]
    warnings: list[str]
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason why each other image is not among the `entries`, by its path."""

    def files(self) -> list[str]:
        """The path of each entry, joined to `root`."""
        return [entry.path if entry.path[0] == "/" else f"{self.root}/{entry.path}" for entry in self.entries]

    def paths(self) -> list[str]:
        """The `files` as they are shown to users. Those of an archive are named as its members."""
        unpacked = _unpacked_pattern()
        return [unpacked.sub("", file) for file in self.files()]

    def without(self, paths: Collection[str], reason: str, warnings: Iterable[str]) -> "Manifest":
        """Leaves these images out. If there are none, the `warnings` are not added."""
        if not paths:
            return self
        entries = [entry for entry in self.entries if entry.path not in paths]
        warnings = [*self.warnings, *map(user_path, warnings)]
        return Manifest(self.root, entries, warnings, self.left_out | dict.fromkeys(paths, reason))

    def with_class_names(self, class_names: Mapping[str, str]) -> "Manifest":
        """Renames the labels. An image is left out if each of its labels gets an empty name."""
        if not class_names:
            return self
        names, entries, unlabelled = {clean(label): clean(name) for label, name in class_names.items()}, [], set()
        for entry in self.entries:
            labels = {names.get(label, label) for label in entry.labels}
            entries.append(replace(entry, labels=tuple(sorted(labels - {""}))))
            if labels == {""}:
                unlabelled.add(entry.path)
        no_classes = " or ".join(f"'{label}'" for label, name in names.items() if not name)
        warning = (
            f"{len(unlabelled):,} image(s) are left out, since data.class_names gives their label, {no_classes}, "
            "no class."
        )
        return replace(self, entries=entries).without(unlabelled, "no label", [warning])


def user_path(text: str | Path) -> str:
    """A path or a message, with each file that was unpacked into the cache named as in `/data/set.zip/cat/1.jpg`."""
    return _unpacked_pattern().sub("", str(text))


def _unpacked_pattern() -> re.Pattern[str]:
    return re.compile(re.escape(str(cache_folder())) + _UNPACKED)


@contextmanager
def errors_with_user_paths() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (user_path(str(error)),)
        raise


@errors_with_user_paths()
def annotate(path: Path, entries: list[ManifestEntry], *, multi_label: bool) -> Annotations:
    """Turns manifest entries into arrays of labels and split indices. `path` is only for error messages.

    Classes are numbered in sorted order over all splits, so labels agree even if a split lacks a class.
    """
    classes = sorted({label for entry in entries for label in entry.labels})
    if len(classes) < 2:
        found = f"only one class, '{classes[0]}'" if classes else "no readable image"
        nested = path.is_dir() and classes and len(Path(entries[0].path).parts) > 2 and (path / classes[0]).is_dir()
        advice = f" If the class folders are inside {path / classes[0]}, name that folder." if nested else ""
        raise InputError(f"{path} has {found}. A classifier needs images of at least two classes.{advice}")
    has_groups = any(entry.group for entry in entries)
    return Annotations(
        encode_labels(entries, classes, multi_label=multi_label),
        classes,
        {split: np.flatnonzero([entry.split == split for entry in entries]) for split in SPLITS},
        [entry.group or row for row, entry in enumerate(entries)] if has_groups else None,
    )


def encode_labels(entries: Sequence[ManifestEntry], classes: Sequence[str], *, multi_label: bool) -> Labels:
    numbers = {name: number for number, name in enumerate(classes)}
    found = np.array([numbers[label] for entry in entries for label in entry.labels], dtype=np.int64)
    if not multi_label:
        return found
    multi_hot = np.zeros((len(entries), len(classes)), dtype=np.float32)
    multi_hot[np.repeat(np.arange(len(entries)), [len(entry.labels) for entry in entries]), found] = 1
    return multi_hot


def spelling_key(label: str) -> str:
    """A label without letter case, full-width forms, spacing, and the ".0" that spreadsheets give whole numbers."""
    return "".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".0")


def clean(text: str) -> str:
    """Normalises Unicode and whitespace, so that names that look the same compare equal.

    For example, macOS stores é as two code points, and pasted text may contain no-break spaces.
    """
    return " ".join(unicodedata.normalize("NFC", text).split())
