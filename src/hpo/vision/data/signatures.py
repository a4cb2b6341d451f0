"""Finds copies of a picture by their pixels: re-encoded, rescaled, mirrored, turned or slightly recoloured.

An image's signature is a vector of the magnitudes of its lowest spatial frequencies, which these edits hardly change.
It lacks their signs and directions, so it does not hold the picture.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hpo.vision.data.image_set import Rows

Signatures = NDArray[np.uint8]
"""(image, SIGNATURE_SIZE). Each row is a unit vector times 255, or all zeros for a blank image."""

_THUMBNAIL_SIDE = 32
_FREQUENCIES = 12
SIGNATURE_SIZE = _FREQUENCIES**2 - 1
_BATCH_SIZE = 1024

_MAX_DISTANCE = 0.25
"""Between the signatures of two copies. Those of unrelated photos are about 0.6 apart."""
_NEIGHBOURS, _MAX_RATIO = 64, 0.36
"""A copy must also be much nearer than an image's 64th neighbour is. In a set whose images all look alike, such as
trousers on a black ground or parts under a fixed camera, being near is no sign of being a copy."""
_TREES, _LEAF_SIZE = 8, 400


def thumbnail(image: Image.Image) -> NDArray[np.uint8]:
    """The whole picture as a small grey square, from which its signature is computed."""
    side = _THUMBNAIL_SIDE
    return np.asarray(image.convert("L").resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3))


def signatures_of(thumbnails: NDArray[np.uint8]) -> Signatures:
    """The signatures of grey squares of any one size, given as (image, height, width)."""
    side, frequencies = thumbnails.shape[-1], np.arange(_FREQUENCIES)
    cosines = np.cos(np.pi * np.outer(frequencies, np.arange(side) + 0.5) / side).astype(np.float32)
    cosines[0] /= math.sqrt(2)
    # A picture's energy falls with the frequency. Without these weights, only its rough outline would count.
    weights = np.hypot(frequencies, frequencies[:, None]).astype(np.float32)
    is_on_or_above_diagonal = frequencies >= frequencies[:, None]

    signatures = np.empty((len(thumbnails), SIGNATURE_SIZE), np.uint8)
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        pixels = thumbnails[start : start + _BATCH_SIZE]
        contrast = (pixels - pixels.min(axis=(1, 2), keepdims=True)).astype(np.float32)  # A blank image is exactly 0.
        # Mirroring changes only the signs of a cosine transform, and a quarter turn also transposes it.
        magnitudes = np.abs(cosines @ contrast @ cosines.T) * weights
        transposed = magnitudes.transpose(0, 2, 1)
        ordered = np.where(
            is_on_or_above_diagonal, np.maximum(magnitudes, transposed), np.minimum(magnitudes, transposed)
        )
        vectors = ordered.reshape(len(pixels), -1)[:, 1:]  # The first entry is the mean brightness.
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
        signatures[start : start + _BATCH_SIZE] = np.rint(255 * vectors / lengths)
    return signatures


def find_copies(signatures: Signatures) -> Rows:
    """The pairs of rows that are copies of each other, as (pair, 2). A pair may be listed more than once.

    An image is compared only with those that share a leaf with it in one of a few random projection trees, so the
    time grows about linearly. Pass one of each set of identical images, or they count as each other's neighbours.
    """
    candidates = np.flatnonzero(signatures.any(axis=1))
    limits = np.full(len(signatures), _MAX_DISTANCE)
    pairs, distances = [np.empty((0, 2), np.int64)], [np.empty(0)]
    for leaf in _leaves(signatures, candidates):
        vectors = signatures[leaf].astype(np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        similarities = vectors @ vectors.T
        np.fill_diagonal(similarities, -1)
        has_near = np.flatnonzero(_distance(similarities.max(axis=1)) < _MAX_DISTANCE)
        near, to_others = leaf[has_near], _distance(similarities[has_near])
        neighbour = min(_NEIGHBOURS, len(leaf) // 2)
        to_neighbour = np.partition(to_others, neighbour, axis=1)[:, neighbour]
        limits[near] = np.minimum(limits[near], _MAX_RATIO * to_neighbour)
        first, second = np.nonzero(to_others < limits[near, None])
        pairs.append(np.column_stack([near[first], leaf[second]]))
        distances.append(to_others[first, second])
    # A later tree may have found nearer neighbours, which lower the limits.
    found: Rows = np.concatenate(pairs)
    return found[np.concatenate(distances) < limits[found].min(axis=1)]


def _distance(similarities: NDArray[np.float32]) -> NDArray[np.float32]:
    """The distance between unit vectors that have these dot products."""
    return np.sqrt((2 - 2 * similarities).clip(min=0))


def _leaves(signatures: Signatures, rows: Rows) -> Iterator[Rows]:
    """The leaves of each tree. Every level of a tree halves its nodes along one random direction."""
    if len(rows) <= _LEAF_SIZE:
        yield from [rows] if len(rows) else []
        return
    depth = math.ceil(math.log2(len(rows) / _LEAF_SIZE))
    directions = np.random.RandomState(0).randn(SIGNATURE_SIZE, _TREES * depth).astype(np.float32)
    batches = (signatures[start : start + _BATCH_SIZE] for start in range(0, len(signatures), _BATCH_SIZE))
    projections = np.concatenate([batch.astype(np.float32) @ directions for batch in batches])
    for tree in projections.T.reshape(_TREES, depth, -1):
        nodes = [rows]
        for positions in tree:
            nodes = [half for node in nodes for half in np.array_split(node[positions[node].argsort()], 2)]
        yield from nodes
