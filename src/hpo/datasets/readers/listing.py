"""Lists the files under a folder, matches their paths against patterns, and counts the images that go unused."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.decoding import FORMAT_NAMES, SUFFIXES, UNREAD_SUFFIXES

CLASS, GROUP = "<class>", "<group>"
_WILDCARDS = {
    CLASS: "(?P<class>[^/]+?)",
    GROUP: "(?P<group>[^/]+?)",
    "<number>": r"\d+",
    "**/": "(?:.*/)?",
    "**": ".*",
    "*": "[^/]*",
}
_WILDCARD_OR_ESCAPE = re.compile(rf"({'|'.join(map(re.escape, _WILDCARDS))}|\[[*<\[]\])")
_FOLDERS_NAMED = 5


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """The regular expression of a path pattern, to be used with `fullmatch`.

    `*` stands for any part of one name, `**` for any part of a path, and `<number>` for digits. `<class>` and
    `<group>` stand for the shortest part of one name with which the rest matches, and are captured under those names.
    A further `<class>` is captured as `class_`, and so on.
    """
    pieces = _WILDCARD_OR_ESCAPE.split(pattern.removeprefix("./"))
    parts = (
        _WILDCARDS.get(piece) or re.escape(piece[1]) if index % 2 else re.escape(piece)
        for index, piece in enumerate(pieces)
    )
    names = (f"(?P<class{'_' * number}>" for number in count())
    return re.compile(re.sub(r"\(\?P<class>", lambda _: next(names), "".join(parts)), re.DOTALL)


def class_in(match: re.Match[str]) -> str:
    """What a pattern's `<class>` has matched. Several are joined by slashes."""
    return "/".join(part for name, part in match.groupdict().items() if name != "group")


def escape(path: str) -> str:
    """A pattern that matches only `path`."""
    return re.sub(r"([*<\[])", r"[\1]", path)


def suffix_of(path: str) -> str:
    return path[path.rfind(".") :].lower()


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


@dataclass(frozen=True)
class Listing:
    """The visible files and folders under `root`, as paths relative to it."""

    root: Path
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    excluded: dict[str, list[str]] = field(default_factory=dict)
    """The images that each pattern of `data.exclude` has taken out of `images`."""

    def without(self, patterns: Iterable[str]) -> "Listing":
        images, excluded = self.images, self.excluded.copy()
        for pattern in patterns:
            matches = compile_pattern(pattern).fullmatch
            excluded[pattern] = [*excluded.get(pattern, ()), *filter(matches, images)]
            images = [image for image in images if not matches(image)]
        return replace(self, images=images, excluded=excluded)

    def inside(self, folders: Sequence[str]) -> list[str]:
        """The images in these folders or, if none is given, all."""
        prefixes = tuple("" if folder == os.curdir else f"{folder}/" for folder in folders or [os.curdir])
        return [image for image in self.images if image.startswith(prefixes)]

    def left_out(self, used: Collection[str]) -> dict[str, str]:
        """The reason why each image that is not among `used` is left out, by its path."""
        reasons = {file: "unread format" for file in self.others if suffix_of(file) in UNREAD_SUFFIXES}
        reasons |= {image: "excluded" for images in self.excluded.values() for image in images if image not in used}
        return reasons | {image: "no label" for image in self.images if image not in used}

    def left_out_warnings(self, used: Collection[str]) -> Iterator[str]:
        """Counts the images that are excluded, are not among `used`, or have a format that is not read."""
        for pattern, matched in self.excluded.items():
            if images := len(matched):
                yield f"{images:,} image(s) get no labels and are left out, since they match {pattern} in data.exclude."
        in_use, unused = _folders_above(used), Counter[str]()
        for folder, images in Counter(folder_of(image) for image in self.images if image not in used).items():
            unused[next((parent for parent in _from_the_top(folder) if parent not in in_use), folder)] += images
        for folder, images in unused.most_common(_FOLDERS_NAMED):
            yield f"{images:,} image(s) in {self.root / folder} have no labels, and are left out."
        if rest := sum(images for _, images in unused.most_common()[_FOLDERS_NAMED:]):
            yield f"{rest:,} image(s) in {len(unused) - _FOLDERS_NAMED:,} more folders are left out too."
        if unread := self.unread_formats():
            yield f"{unread} file(s) are left out. Convert them to {FORMAT_NAMES}."

    def folders_without_images(self) -> list[str]:
        return sorted(set(self.folders) - _folders_above(self.images))

    def unread_formats(self) -> str:
        """Such as `12 .dcm, 1 .gif`. Empty if there are none."""
        counts = Counter(suffix for suffix in map(suffix_of, self.others) if suffix in UNREAD_SUFFIXES)
        return ", ".join(f"{count:,} {suffix}" for suffix, count in counts.items())


def list_files(root: Path, beside: Sequence[str] = ()) -> Listing:
    """Lists `root`, following symbolic links, and also those of the folders `beside` that are not inside it."""
    listing = Listing(root)
    for folder in ("", *(f"{each}/" for each in beside if each.startswith(("..", "/")))):
        _add_folder(listing, folder, frozenset())
    return listing


def list_neighbours(root: Path, images: Iterable[str]) -> Listing:
    """Lists only the folders that these images are directly in."""
    folders = [folder for folder in sorted(set(map(folder_of, images))) if os.access(root / folder, os.R_OK)]
    files = (f"{folder}{'/' * bool(folder)}{item.name}" for folder in folders for item in _visible(root / folder))
    return Listing(root, [file for file in files if suffix_of(file) in SUFFIXES])


def _add_folder(listing: Listing, prefix: str, ancestors: frozenset[Path]) -> None:
    """`ancestors` are the resolved folders above this one."""
    folder = listing.root / prefix
    real = folder.resolve()
    # A symlink to a parent folder would list this class again, or list the other classes as part of it.
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    listing.folders.append(prefix.removesuffix("/"))
    for item in _visible(folder):
        if _is_folder(item):
            _add_folder(listing, f"{prefix}{item.name}/", ancestors | {real})
        elif item.is_symlink() or item.is_file():  # A broken link is reported with the other unreadable images.
            (listing.images if suffix_of(item.name) in SUFFIXES else listing.others).append(prefix + item.name)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries sorted by name, without hidden ones and the metadata folders of macOS and Synology."""
    try:
        with os.scandir(folder) as items:
            return sorted(
                (item for item in items if not item.name.startswith((".", "__MACOSX", "@eaDir"))),
                key=lambda item: item.name,
            )
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None


def _is_folder(item: os.DirEntry[str]) -> bool:
    try:
        return item.is_dir()
    except OSError:  # A symlink that points to itself.
        return False


def _from_the_top(folder: str) -> list[str]:
    """`a/b` gives `a` and `a/b`."""
    names = folder.split("/")
    return ["/".join(names[: depth + 1]) for depth in range(len(names))]


def _folders_above(files: Iterable[str]) -> set[str]:
    return {parent for folder in set(map(folder_of, files)) for parent in _from_the_top(folder)}
