"""Lists the images in an ImageFolder layout: ROOT/CLASS/..., or ROOT/SPLIT/CLASS/... with train, val and test."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hpo.core.errors import InputError
from hpo.vision.data.decoding import SUFFIXES, UNREAD_SUFFIXES
from hpo.vision.data.manifest import SPLIT_NAMES, Manifest, ManifestEntry, clean

_SUPPORTED_FORMATS = "JPEG, PNG, WebP, BMP and TIFF are read."


def list_folder(root: Path) -> Manifest:
    """Lists the images under `root` with their classes and splits, and warns of any that are left out."""
    folders = _subfolders(root)
    splits = {folder: SPLIT_NAMES[name] for folder in folders if (name := clean(folder.name).lower()) in SPLIT_NAMES}
    # A class may be called "train" too, so such a folder counts as a split only if it has class folders inside.
    train_folders = [folder for folder, split in splits.items() if split == "train"]
    if not any(_has_images(inner) for folder in train_folders for inner in _subfolders(folder)):
        if len(splits) == len(folders) > 1:
            raise InputError(
                f"{root} is divided into splits, but has no training images in class folders. Arrange them as "
                f"{root / 'train' / 'cat' / '1.jpg'}, or give a CSV of paths and labels."
            )
        splits = {root: "train"}

    entries, warnings, unread = [], [], Counter[str]()
    if root not in splits:
        others = [folder for folder in folders if folder not in splits and _has_images(folder)]
        warnings += [f"{folder} is not train, val or test, and is left out." for folder in others]
    for top, split in splits.items():
        if loose := sum(_suffix(item.name) in SUFFIXES for item in _visible(top)):
            warnings.append(f"{loose} image(s) directly in {top} have no class folder, and are left out.")
        for folder in _subfolders(top):
            label, files = clean(folder.name), list(_files(folder, frozenset({top.resolve()})))
            found = [
                ManifestEntry(os.path.relpath(file, root), label, split) for file in files if _suffix(file) in SUFFIXES
            ]
            unread.update(suffix for suffix in map(_suffix, files) if suffix in UNREAD_SUFFIXES)
            if not found:
                warnings.append(f"{folder} holds no images, and is left out.")
            entries += found
    others_found = ", ".join(f"{count:,} {suffix}" for suffix, count in unread.items())
    if not entries:
        raise InputError(
            f"{root} has no class folders with images in them. Put each class in a folder of its own, such as "
            f"{root / 'cat' / '1.jpg'}, or give a CSV of paths and labels. {_SUPPORTED_FORMATS}"
            + (f" Convert the {others_found} file(s)." if unread else "")
        )
    if unread:
        warnings.append(f"{others_found} file(s) are left out. Convert them: {_SUPPORTED_FORMATS}")
    if root in splits:
        warnings += _layout_warnings(entries)
    return Manifest(root, entries, warnings)


def _layout_warnings(entries: list[ManifestEntry]) -> Iterator[str]:
    """Warns if the class folders look like splits with unusual names, such as `seg_train` and `seg_test`.

    The sign is that they all contain subfolders of the same names.
    """
    inner: dict[str, set[str]] = {}
    for entry in entries:
        _, *folders, _ = entry.path.split("/")
        inner.setdefault(entry.label, set()).add(folders[0] if folders else "")
    shared = set.intersection(*inner.values()) - {""}
    if len(inner) > 1 and len(shared) > 1:
        yield (
            f"{', '.join(list(inner)[:3])} count as classes, though each holds the same folders, such as "
            f"{' and '.join(sorted(shared)[:2])}. Splits are read only as the top level, named train, val and test."
        )


def _visible(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's entries sorted by name, without hidden ones and the metadata folders of macOS and Synology."""
    try:
        with os.scandir(folder) as items:
            return sorted(
                (item for item in items if not item.name.startswith((".", "__MACOSX", "@eaDir"))),
                key=lambda item: item.name,
            )
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None


def _subfolders(folder: Path) -> list[Path]:
    return [Path(item) for item in _visible(folder) if _is_folder(item)]


def _is_folder(item: os.DirEntry[str]) -> bool:
    try:
        return item.is_dir()
    except OSError:  # A symlink that points to itself.
        return False


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _has_images(folder: Path) -> bool:
    return any(_suffix(file) in SUFFIXES for file in _files(folder, frozenset()))


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yields the files under `folder`, following symlinks. `ancestors` are the resolved folders above it."""
    real = folder.resolve()
    # A symlink to a parent folder would list this class again, or list the other classes as part of it.
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    for item in _visible(folder):
        if _is_folder(item):
            yield from _files(Path(item), ancestors | {real})
        elif item.is_symlink() or item.is_file():  # A broken link is reported with the other unreadable images.
            yield item.path
