"""Lists a folder per class, alone or under train, val and test."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hpo.core.errors import InputError
from hpo.vision.data.decoding import SUFFIXES, UNREAD_SUFFIXES
from hpo.vision.data.manifest import SPLIT_NAMES, Manifest, ManifestEntry, clean

_READ = "JPEG, PNG, WebP, BMP and TIFF are read."


def list_folder(root: Path) -> Manifest:
    folders = _subfolders(root)
    splits = {folder: SPLIT_NAMES[name] for folder in folders if (name := clean(folder.name).lower()) in SPLIT_NAMES}
    # A class may well be called "train". A split has class folders inside.
    if not any(split == "train" and any(map(_has_images, _subfolders(f))) for f, split in splits.items()):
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
            f"{root / 'cat' / '1.jpg'}, or give a CSV of paths and labels. {_READ}"
            + (f" Convert the {others_found} file(s)." if unread else "")
        )
    if unread:
        warnings.append(f"{others_found} file(s) are left out. Convert them: {_READ}")
    if root in splits:
        warnings += _layout_warnings(entries)
    return Manifest(root, entries, warnings)


def _layout_warnings(entries: list[ManifestEntry]) -> Iterator[str]:
    """Folders such as `seg_train` and `seg_test` would pass for classes, but for what they hold."""
    inner: dict[str, set[str]] = {}
    for entry in entries:
        _, *folders, _ = entry.path.split("/")
        inner.setdefault(entry.label, set()).add(folders[0] if folders else "")
    if len(inner) > 1 and len(shared := set.intersection(*inner.values()) - {""}) > 1:
        yield (
            f"{', '.join(list(inner)[:3])} count as classes, though each holds the same folders, such as "
            f"{' and '.join(sorted(shared)[:2])}. Splits are read only as the top level, named train, val and test."
        )


def _visible(folder: Path | str) -> list[os.DirEntry[str]]:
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
    except OSError:  # A link that leads to itself.
        return False


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _has_images(folder: Path) -> bool:
    return any(_suffix(file) in SUFFIXES for file in _files(folder, frozenset()))


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    # A link that leads back up would repeat this class, or swallow the others.
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    for item in _visible(folder):
        if _is_folder(item):
            yield from _files(Path(item), ancestors | {real})
        elif item.is_symlink() or item.is_file():  # A broken link is reported with the other unreadable images.
            yield item.path
