"""Finds segmentation masks among a dataset's images.

A name alone does not tell, since `with_mask` and `12_mask.jpg` may be photos of people who wear one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from hpo.datasets.decoding import UnreadableImageError, opened
from hpo.datasets.readers.listing import Listing, compile_pattern, escape, folder_of
from hpo.datasets.readers.names import is_generic, words_in
from hpo.datasets.scans import Scan

_WORDS = (
    *("mask", "masks", "seg", "segmentation", "segmentations", "trimap", "trimaps", "gt", "groundtruth", "truth"),
    *("annotation", "annotations", "label", "labels"),
)
_IN_FILE_NAME = re.compile(rf"[-_. ](?:{'|'.join(_WORDS)})(?=[-_. \d])|^(?:{'|'.join(_WORDS)})[-_. ]", re.IGNORECASE)
_SAMPLED_IMAGES, _MOST_PATTERNS, _MOST_TWINS = 8, 20, 3
_MOST_COLOURS, _BLACK_OR_WHITE_FRACTION = 32, 0.95


def find_masks(listing: Listing) -> list[str]:
    """The patterns for `data.exclude` that match the masks."""
    folders = set(listing.folders)
    beside_images = {
        name
        for parent, _, name in (folder.rpartition("/") for folder in folders)
        if name.casefold() in ("masks", "mask")
        and any(f"{parent}/{each}".removeprefix("/") in folders for each in ("images", "image", "Images", "imgs"))
    }
    names = sorted({folder.rpartition("/")[2] for folder in folders})
    certain = [f"**/{escape(name)}/**" for name in sorted(beside_images)]
    candidates = [f"**/{escape(name)}/**" for name in names if set(words_in(name)) & {*_WORDS} and not is_generic(name)]
    in_names = (_IN_FILE_NAME.search(image.rpartition("/")[2]) for image in listing.images)
    candidates += sorted({f"**/{'*' * bool(found.start())}{found[0]}*" for found in in_names if found})
    candidates += twin_patterns(listing)

    chosen: list[str] = []
    for pattern in list(dict.fromkeys([*certain, *candidates]))[:_MOST_PATTERNS]:
        rest = listing.without([pattern])
        matched = list(filter(compile_pattern(pattern).fullmatch, listing.images))
        if matched and rest.images:
            is_mask = pattern in certain or (
                _look_like_masks(listing, matched) and not _look_like_masks(rest, rest.images)
            )
            if is_mask:
                chosen.append(pattern)
                listing = rest
    return chosen


def twin_patterns(listing: Listing) -> list[str]:
    """Patterns for the parts of a set in which nearly each image has a twin of the same name in another part.

    The parts differ by their extension, or by the name of a folder that several folders have inside.
    """
    by_suffix, by_folder = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for image in listing.images:
        stem, _, suffix = image.rpartition(".")
        by_suffix[f"**/*.{escape(suffix)}"].add(stem)
        *parents, folder, name = "", *stem.split("/")
        by_folder[f"**/{escape(folder)}/*"].add("/".join([*parents, name]))
    by_folder = defaultdict(set, {key: each for key, each in by_folder.items() if len(set(map(folder_of, each))) > 1})
    patterns = []
    for parts in (by_suffix, by_folder):
        uses = Counter(stem for stems in parts.values() for stem in stems)
        twins = [key for key, stems in parts.items() if sum(uses[stem] > 1 for stem in stems) >= 0.9 * len(stems)]
        patterns += twins if len(twins) <= _MOST_TWINS else []
    return patterns


def _look_like_masks(listing: Listing, images: Sequence[str]) -> bool:
    def is_mask(image: str) -> bool:
        try:
            with opened(listing.root / image) as picture:
                if isinstance(picture, Scan):
                    return len(np.unique(picture.read())) <= _MOST_COLOURS
                counts = picture.convert("L").histogram()
        except UnreadableImageError:
            return False
        # JPEG blurs a mask's edges into many greys.
        is_black_and_white = sum(counts[:8]) + sum(counts[-8:]) >= _BLACK_OR_WHITE_FRACTION * sum(counts)
        return is_black_and_white or sum(map(bool, counts)) <= _MOST_COLOURS

    sample = images[:: max(1, len(images) // _SAMPLED_IMAGES)]
    return 4 * sum(map(is_mask, sample)) > 3 * len(sample)
