"""Finds the image file that a table's cell means, where the cell is an id, a bare name or another machine's path."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.manifest import clean
from hpo.datasets.readers.listing import folder_of, suffix_of
from hpo.datasets.readers.names import split_in

_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]*$)")
"""What Label Studio puts before the name of a file that is uploaded to it."""


class ImageIndex:
    """Images by their names, whatever their folder, extension, letter case or leading zeros."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_folder_and_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._images = list(images)
        for image in self._images:
            *_, folder, name = "", *_parts(image)
            self._by_stem[stem := _stem(name)].append(image)
            self._by_folder_and_stem[folder, stem].append(image)
        self._folders = {folder for folder, _ in self._by_folder_and_stem} - {""}

    def find(self, cell: str, preferences: Sequence[Callable[[str], bool]] = ()) -> list[str]:
        """The images whose paths end most like `cell`. The `preferences` for their folders break a tie, in order."""
        for spelling in _spellings(cell):
            *_, folder, name = parts = ["", *_parts(spelling)]
            # If `cat/1.jpg` is missing, `dog/1.jpg` must not take its place.
            if folder in self._folders:
                found = self._by_folder_and_stem.get((folder, _stem(name)))
            else:
                found = self._by_stem.get(_stem(name))
            if found:
                return _narrowed(found, parts, cell, preferences) if len(found) > 1 else found
        return []

    def inside(self, cell: str) -> list[str]:
        """The images in and under the one folder whose path ends most like `cell`. Empty if there is no such folder."""
        parts = [part for part in _parts(cell) if part]
        folders = self._folders_by_name.get(parts[-1], {}) if parts else {}
        ends = {folder: min(len(folder), len(parts)) for folder in folders}
        found = [folder for folder, end in ends.items() if list(folder[-end:]) == parts[-end:]]
        return folders[found[0]] if len(found) == 1 else []

    @cached_property
    def _folders_by_name(self) -> dict[str, dict[tuple[str, ...], list[str]]]:
        folders: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
        for image in self._images:
            parts = tuple(_parts(image))
            for depth in range(1, len(parts)):
                folders[parts[depth - 1]][parts[:depth]].append(image)
        return folders


def direct_path(folder: str, cell: str) -> str:
    """The path in a cell, for a table in `folder`."""
    return os.path.normpath(os.path.join(folder, cell.replace("\\", "/")))  # noqa: PTH118  pathlib is far slower.


def image_at(root: Path, folder: str, cell: str) -> list[str]:
    """The `direct_path` as a list of one, which is empty if there is no such file."""
    path = direct_path(folder, cell)
    return [path] if os.path.isfile(os.path.join(root, path)) else []  # noqa: PTH113, PTH118


def folder_preferences(folder: str, split: str, labels: Sequence[str]) -> list[Callable[[str], bool]]:
    """Of several images with one name, a row means the one in its table's `folder`, or in its label's or split's."""
    return [
        lambda other: f"{other}/".startswith(f"{folder}/"),
        lambda other: any(clean(name) in labels for name in other.split("/")),
        lambda other: split_in(other) == split,
    ]


def _narrowed(found: list[str], parts: list[str], cell: str, preferences: Sequence[Callable[[str], bool]]) -> list[str]:
    def likeness(image: str) -> tuple[int, bool, bool]:
        *folders, name = _parts(image)
        pairs = zip(reversed(folders), reversed(parts[:-1]), strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return shared, parts[-1] in (name, name.rpartition(".")[0]), cell.endswith(image.rpartition("/")[2])

    best = max(map(likeness, found))
    found = [image for image in found if likeness(image) == best]
    for is_preferred in preferences:
        found = [image for image in found if is_preferred(folder_of(image))] or found
    return found


def _spellings(cell: str) -> Iterator[str]:
    yield cell
    # The path in a web address. Label Studio puts that of a local file after `?d=`.
    yield (path := unquote(cell.rpartition("?d=")[2].partition("?")[0]))
    yield _UPLOAD_PREFIX.sub("", path)


def _parts(path: str) -> list[str]:
    return clean(path).casefold().replace("\\", "/").split("/")


def _stem(name: str) -> str:
    stem = name.rpartition(".")[0] if suffix_of(name) in SUFFIXES else name
    return stem.lstrip("0") or "0" if stem.isdigit() else stem
