"""Reads classes and splits from the paths of images, by the patterns in `data.splits`."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.arrays import SPLITS
from hpo.datasets.decoding import FORMAT_NAMES
from hpo.datasets.manifest import INIT_ADVICE, SPLIT_NAMES, Manifest, ManifestEntry, clean
from hpo.datasets.readers.listing import CLASS, Listing, class_in, compile_pattern, escape, list_files
from hpo.datasets.readers.names import is_only_a_split, split_in
from hpo.datasets.source import Source

CLASS_FOLDERS = f"{CLASS}/**"
"""The pattern of a folder for each class, with any depth of folders inside."""


def list_folder(root: Path, source: Source, of_tables: Manifest | None = None) -> Manifest:
    """Lists the images under `root` with their classes and splits, and warns of any that are left out.

    `of_tables` has the images of those splits that tables give. A row goes before a pattern.
    """
    everything = list_files(root)
    listing = everything.without(source.exclude)
    splits = source.splits or default_splits(listing)
    splits = {split: list(map(_as_pattern, places)) for split, places in splits.items()}
    entries, warnings = label_by_patterns(listing, splits), []
    for split, patterns in splits.items():
        for pattern in patterns:
            if source.splits and not any(map(compile_pattern(pattern).fullmatch, listing.images)):
                raise InputError(f"No image in {root} matches {pattern}, which data.splits.{split} has. {INIT_ADVICE}")
            warnings += _empty_class_warnings(everything, pattern) if pattern.endswith(CLASS_FOLDERS) else []
    rows = {entry.path: entry for entry in of_tables.entries} if of_tables else {}
    entries = {path: entry for path, entry in entries.items() if path not in rows}
    for name, paths in _splits_among_classes(entries, source).items():
        warnings.append(
            f"'{name}' is the name of a split, so it is not read as a class. Name its images in data.splits or "
            f"data.exclude or, if it is a class, add `class_names: {{{name}: {name}}}` to `data`."
        )
        entries = {path: entry for path, entry in entries.items() if path not in paths}
    if of_tables:
        entries |= rows
        warnings += of_tables.warnings
    if not entries:
        unread = listing.unread_formats()
        raise InputError(
            f"{root} has no class folders with images in them. Put each class in a folder of its own, such as "
            f"{root / 'cat' / '1.jpg'}, or give a table of paths and labels. "
            + (f"Convert the {unread} file(s) to {FORMAT_NAMES}." if unread else INIT_ADVICE)
        )
    warnings += listing.left_out_warnings(entries)
    return Manifest(root, list(entries.values()), warnings, listing.left_out(entries))


def _splits_among_classes(entries: Mapping[str, ManifestEntry], source: Source) -> dict[str, set[str]]:
    """The images of folders such as `test` and `unlabelled` that lie beside two or more class folders, by folder."""
    names = {entry.labels[0] for entry in entries.values()}
    classes = {*source.known_classes, *source.class_names}
    splits = {name for name in names - classes if is_only_a_split(name) and split_in(name) != "train"}
    if len(names - splits) < 2:
        return {}
    return {name: {path for path, entry in entries.items() if entry.labels == (name,)} for name in sorted(splits)}


def _as_pattern(place: str) -> str:
    """A plain folder stands for the class folders inside it."""
    return place if CLASS in place else f"{escape(place.rstrip('/'))}/{CLASS_FOLDERS}"


def label_by_patterns(listing: Listing, splits: Mapping[str, Sequence[str]]) -> dict[str, ManifestEntry]:
    """The images that match a pattern, by path."""
    entries: dict[str, ManifestEntry] = {}
    labels_of = cache(lambda name: (clean(name),))
    # Training goes first, and gives way: its pattern may also match a `test` folder beside the class folders.
    for split in SPLITS:
        for match in (compile_pattern(pattern).fullmatch for pattern in splits.get(split, ())):
            found = filter(None, map(match, listing.images))
            entries |= {each[0]: ManifestEntry(each[0], labels_of(class_in(each)), split) for each in found}
    return entries


def default_splits(listing: Listing) -> Mapping[str, Sequence[str]]:
    """What an unset `data.splits` stands for: ROOT/CLASS, or ROOT/SPLIT/CLASS with splits of the usual names."""
    folders = [folder for folder in listing.folders if folder and "/" not in folder]
    named = {folder: SPLIT_NAMES[name] for folder in folders if (name := clean(folder).lower()) in SPLIT_NAMES}
    # A class may be called "train" too, so such a folder counts as a split only if it has class folders inside.
    with_classes = {image.partition("/")[0] for image in listing.images if image.count("/") > 1}
    if any(named.get(folder) == "train" for folder in with_classes):
        splits: dict[str, list[str]] = {}
        for folder, split in named.items():
            splits.setdefault(split, []).append(f"{folder}/{CLASS_FOLDERS}")
        return splits
    if len(named) == len(folders) > 1:
        raise InputError(
            f"{listing.root} is divided into splits, but has no training images in class folders. Arrange them as "
            f"{listing.root / 'train' / 'cat' / '1.jpg'}, or give a table of paths and labels. {INIT_ADVICE}"
        )
    return {"train": [CLASS_FOLDERS]}


def _empty_class_warnings(listing: Listing, pattern: str) -> list[str]:
    """Names the class folders that hold no image at all."""
    is_class_folder = compile_pattern(pattern.removesuffix("/**")).fullmatch
    empty = filter(is_class_folder, listing.folders_without_images())
    return [f"{listing.root / folder} holds no images, and is left out." for folder in empty]
