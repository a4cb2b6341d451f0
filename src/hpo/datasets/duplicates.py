"""Works out which images belong together: copies of one picture, shots of one scene, and members of one group.

No score is to be measured on an image that belongs with a training image.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hpo.datasets.arrays import PixelFile, Pixels, Rows
from hpo.datasets.decoding import from_array
from hpo.datasets.manifest import ManifestEntry
from hpo.datasets.readers.listing import folder_of
from hpo.datasets.signatures import SIGNATURE_SIZE, Signatures, find_copies, signatures_of

Hashes = NDArray[np.uint64]
"""One for each image. 0 stands for none."""

_THUMBNAILS_HELD = 1024
_COMPARED_SIDES, _LARGEST_ERROR = {"L": 32, "RGB": 8}, 12
"""Re-encoding or rescaling a picture changes no pixel of these thumbnails by more than so many levels. JPEG keeps
less of the colour than of the brightness."""
_AUGMENTED_NAMES = (
    # Roboflow's `12_jpg.rf.HASH`, and the same after a second export.
    re.compile(r"(.+?)(?:[_.][a-z]{3,4})?\.rf\.[0-9a-f]{16,}.*", re.IGNORECASE),
    # Augmentor's `cat_original_12.jpg_UUID`.
    re.compile(r".*?_original_(.+)\.[a-z]{3,4}_[0-9a-f-]{36}", re.IGNORECASE),
    # `12_aug3`, `img_12-flipped` and `12_rot90`. The digit before the word spares names such as `black_rot1`.
    re.compile(r"(.*?\d)[-_. ](?:aug(?:mented)?|[hv]?flip[a-z]*|mirror(?:ed)?|rot(?:ated?)?)(?:[-_]?\d+)?", re.I),
)


@dataclass(frozen=True)
class ImageKeys:
    """What each image of a set is recognised by. It holds no picture, and names only as hashes."""

    pixels: Hashes
    """Of the decoded square."""
    signatures: Signatures
    sources: Hashes
    """Of the original that an augmented image's file name mentions."""
    groups: Hashes
    labels: Hashes

    @classmethod
    def of_files(cls, entries: Sequence[ManifestEntry], pixels: list[int], signatures: Signatures) -> "ImageKeys":
        sources, groups = hashes_of(sources_in_names(entries)), hashes_of(entry.group for entry in entries)
        labels = hashes_of(repr(sorted(entry.labels)) for entry in entries)
        return cls(np.array(pixels, np.uint64), signatures, sources, groups, labels)

    @classmethod
    def of_array(cls, images: Pixels) -> "ImageKeys":
        """The keys of (image, height, width, channel) squares that have no names."""
        luma = np.array([0.299, 0.587, 0.114] if images.shape[3] == 3 else [1], np.float32)
        grey = np.concatenate([(part @ luma).astype(np.uint8) for part in np.array_split(images, 16)])
        none = np.zeros(len(images), np.uint64)
        pixels = np.array([_hash(image.tobytes()) for image in images], np.uint64)
        return cls(pixels, signatures_of(grey), none, none, none)

    def lookalikes(self) -> Rows:
        """The pairs of images that have the same pixels, the same original, or nearly the same signature."""
        _, distinct = np.unique(self.pixels, return_index=True)
        similar = distinct[find_copies(self.signatures[distinct])]
        return np.concatenate([np.unique(similar, axis=0), equal_pairs(self.pixels), equal_pairs(self.sources)])

    def copies(self, lookalikes: Rows, pixels: Pixels | PixelFile) -> Rows:
        """A number for each image, which it shares with its copies and with no other image.

        Lookalikes with different labels are copies only if they are the same picture. Any difference between them, be
        it a crack, a colour or a mirroring, may be just what the labels are about.
        """
        first, second = lookalikes.T
        is_copy = (self.labels[first] == self.labels[second]) | (self.pixels[first] == self.pixels[second])
        is_copy[~is_copy] = [_are_same_picture(*pixels[pair]) for pair in lookalikes[~is_copy]]
        return connect(len(self.pixels), lookalikes[is_copy])

    def related(self, shots: Rows) -> Rows:
        """A number for each image, which it shares with its `shots`, its group, their shots, and so on."""
        return connect(len(shots), equal_pairs(shots + 1), equal_pairs(self.groups))

    def leaking(self, copies: Rows, shots: Rows) -> Rows:
        """As `related`, without the `shots` that have another label: those cannot give an image's label away."""
        _, shots_by_label = np.unique(
            np.column_stack([shots.astype(np.uint64), self.labels]), axis=0, return_inverse=True
        )
        return connect(len(shots), equal_pairs(copies + 1), equal_pairs(shots_by_label + 1), equal_pairs(self.groups))


def dominates_a_class(shots: Rows, copies: Rows, labels: Rows) -> NDArray[np.bool_]:
    """A mask of the images whose set of `shots` has several pictures, and over half of all those of some class.

    Under a fixed camera, parts from one mould all look like one scene. No split could keep such a set together.
    """
    _, pictures = np.unique(np.column_stack([copies, labels]), axis=0, return_index=True)
    parts, sizes = np.unique(np.column_stack([shots, labels])[pictures], axis=0, return_counts=True)
    is_dominant = (sizes > 1) & (2 * sizes > np.bincount(labels[pictures])[parts[:, 1]])
    return np.isin(shots, parts[is_dominant, 0])


def _are_same_picture(first: Pixels, second: Pixels) -> bool:
    """Whether two decoded squares differ only as re-encoding makes them: slightly, and all over."""
    for mode, side in _COMPARED_SIDES.items():
        size = (min(side, len(first) // 2),) * 2
        one, other = (from_array(each).convert(mode).resize(size, Image.Resampling.BOX) for each in (first, second))
        errors = np.abs(np.asarray(one, np.float32) - np.asarray(other))
        if errors.max() > min(_LARGEST_ERROR, 2 + 6 * np.sqrt(np.square(errors).mean())):
            return False
    return True


class PixelKeys:
    """Collects the hashes and signatures of images as they are decoded, without keeping all their thumbnails."""

    def __init__(self) -> None:
        self.hashes: list[int] = []
        self._signatures = [np.empty((0, SIGNATURE_SIZE), np.uint8)]
        self._thumbnails: list[Pixels] = []

    def add(self, square: bytes, thumbnail: Pixels) -> None:
        self.hashes.append(_hash(square))
        self._thumbnails.append(thumbnail)
        if len(self._thumbnails) == _THUMBNAILS_HELD:
            self._compute_signatures()

    def signatures(self) -> Signatures:
        self._compute_signatures()
        return np.concatenate(self._signatures)

    def _compute_signatures(self) -> None:
        if self._thumbnails:
            self._signatures.append(signatures_of(np.stack(self._thumbnails)))
            self._thumbnails = []


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def source_in_name(path: str) -> str | None:
    """The name of the original, if `path` is named as an augmented copy of it."""
    stem = _stem(path)
    matches = (pattern.fullmatch(stem) for pattern in _AUGMENTED_NAMES)
    return next((match[1] for match in matches if match), None)


def sources_in_names(entries: Sequence[ManifestEntry]) -> list[str | None]:
    """For each augmented image and for its original, a text that names that original. None for other images.

    Files are often numbered from 1 in each class or folder. So the text has the image's labels too and, if several
    originals have the same name, its folder.
    """
    sources = [source_in_name(entry.path) for entry in entries]
    augmented = {(entry.labels, source) for entry, source in zip(entries, sources, strict=True) if source}
    if not augmented:
        return sources
    keys = [(entry.labels, source or _stem(entry.path)) for entry, source in zip(entries, sources, strict=True)]
    originals = Counter(key for key, source in zip(keys, sources, strict=True) if source is None)
    return [
        repr((key, folder_of(entry.path) if originals[key] > 1 else "")) if key in augmented else None
        for entry, key in zip(entries, keys, strict=True)
    ]


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def hashes_of(texts: Iterable[str | None]) -> Hashes:
    return np.array([_hash(ascii(text).encode()) if text else 0 for text in texts], np.uint64)


def equal_pairs(values: NDArray[np.integer]) -> Rows:
    """Pairs each row whose value is not 0 with the first row that has the same value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    pairs: Rows = np.column_stack([np.arange(len(values)), first[inverse]])[values != 0]
    return pairs


def connect(images: int, *pairs: Rows) -> Rows:
    """Numbers the images so that the two of each pair have the same number."""
    # Imported here, since the built-in sets do without it.
    from scipy.sparse import coo_array, csgraph

    edges = np.concatenate(pairs).T
    graph = coo_array((np.ones(edges.shape[1], bool), edges), shape=(images, images))
    numbers: Rows = csgraph.connected_components(graph, directed=False)[1].astype(np.int64)
    return numbers
