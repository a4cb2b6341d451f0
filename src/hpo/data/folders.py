"""Lists a folder per class, alone or under train, val and test."""

import os
from collections.abc import Iterator
from pathlib import Path

from hpo.data.decoding import SUFFIXES
from hpo.data.listing import SPLIT_NAMES, Entry, Listing, clean
from hpo.domain.errors import InputError


def list_folder(root: Path) -> Listing:
    folders = _subfolders(root)
    splits = {folder: SPLIT_NAMES[name] for folder in folders if (name := folder.name.lower()) in SPLIT_NAMES}
    # A class may well be called "train". A split has class folders inside.
    if not any(split == "train" and any(map(_has_images, _subfolders(f))) for f, split in splits.items()):
        splits = {root: "train"}

    entries, warnings = [], []
    if root not in splits:
        others = [folder for folder in folders if folder not in splits and _has_images(folder)]
        warnings += [f"{folder} is not train, val or test, and is left out." for folder in others]
    for top, split in splits.items():
        if loose := sum(map(_is_image, _visible(top))):
            warnings.append(f"{loose} image(s) directly in {top} have no class folder, and are left out.")
        for folder in _subfolders(top):
            label = clean(folder.name)
            found = [Entry(os.path.relpath(file, root), label, split) for file in _images(folder, frozenset())]
            if not found:
                warnings.append(f"{folder} holds no images, and is left out.")
            entries += found
    if not entries:
        raise InputError(
            f"{root} has no class folders with images in them. Put each class in a folder of its own, such as "
            f"{root / 'cat' / '1.jpg'}, or give a CSV of paths and labels. JPEG, PNG, WebP, BMP and TIFF are read."
        )
    return Listing(root, entries, warnings)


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
    return [Path(item) for item in _visible(folder) if item.is_dir()]


def _is_image(item: os.DirEntry[str]) -> bool:
    # A broken link counts, so that it is reported with the other unreadable images.
    return item.name[item.name.rfind(".") :].lower() in SUFFIXES and (item.is_file() or item.is_symlink())


def _has_images(folder: Path) -> bool:
    return any(_images(folder, frozenset()))


def _images(folder: Path, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    # A link that leads back up would repeat this class, or swallow the others.
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    for item in _visible(folder):
        if item.is_dir():
            yield from _images(Path(item), ancestors | {real})
        elif _is_image(item):
            yield item.path
