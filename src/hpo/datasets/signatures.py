"""Finds copies of a picture by their pixels: re-encoded, rescaled, mirrored, turned or slightly recoloured.

An image's signature is a vector of the magnitudes of its lowest spatial frequencies, which these edits hardly change.
It lacks their signs and directions, so it does not hold the picture.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hpo.datasets.arrays import Rows

Signatures = NDArray[np.uint8]
"""(image, SIGNATURE_SIZE). Each row is a unit vector times 255, or all zeros for a blank image."""

_THUMBNAIL_SIDE = 32
_FREQUENCIES = 12
SIGNATURE_SIZE = _FREQUENCIES**2 - 1
_BATCH_SIZE, _QUERIES_AT_ONCE = 1024, 128

_MAX_DISTANCE = 0.25
"""Between the signatures of two copies. Those of unrelated photos are about 0.6 apart."""
_GAP = 1.8
"""An image's copies must also stand apart: the nearest other image is this many times as far as the furthest of them.
Where many images look alike, such as trousers on a black ground, being near is not enough."""
_MOST_COPIES = 64
"""More lookalikes than this, or than a quarter of a small set, are no copies but a class under a fixed camera."""
_NOISE = 0.015
"""The distance that rounding a signature to bytes can make. A gap that is due to less says nothing."""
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
    most_copies = min(_MOST_COPIES, max(4, len(signatures) // 4))
    pairs = [np.empty((0, 2), np.int64)]
    for leaf in _leaves(signatures, np.flatnonzero(signatures.any(axis=1))):
        vectors = _unit_vectors(signatures[leaf])
        similarities = vectors @ vectors.T
        np.fill_diagonal(similarities, -1)
        near = np.flatnonzero(_distance(similarities.max(axis=1)) < _MAX_DISTANCE)
        distances = _distance(similarities[near])
        is_copy = distances[:, near] <= _copy_radii(distances, min(most_copies, len(leaf) - 2))[:, None]
        pairs.append(leaf[near[np.argwhere(is_copy & is_copy.T)]])
    return np.concatenate(pairs)


def find_copies_among(queries: Signatures, known: Signatures) -> Rows:
    """The (query, known row) pairs that are copies. Each query is judged as if it alone had been added to `known`."""
    most_copies = min(_MOST_COPIES, max(4, len(known) // 4), len(known) - 1)
    vectors, pairs = _unit_vectors(known), [np.empty((0, 2), np.int64)]
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        similarities = _unit_vectors(queries[start : start + _QUERIES_AT_ONCE]) @ vectors.T
        near = np.flatnonzero(_distance(similarities.max(axis=1)) < _MAX_DISTANCE)
        distances = _distance(similarities[near])
        for query, row in np.argwhere(distances <= _copy_radii(distances, most_copies)[:, None]).tolist():
            # It must also stand apart as the known image sees it, among that one's other neighbours.
            seen_from_row = _distance(vectors[row] @ vectors.T)
            seen_from_row[row] = distances[query, row]
            if distances[query, row] <= _copy_radii(seen_from_row[None], most_copies)[0]:
                pairs.append(np.array([[start + near[query], row]]))
    return np.concatenate(pairs)


def _unit_vectors(signatures: Signatures) -> NDArray[np.float32]:
    vectors = signatures.astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
    return vectors


def _copy_radii(distances: NDArray[np.float32], most_copies: int) -> NDArray[np.float32]:
    """For each row of distances to other images, that of its furthest copy, or -1 if it has none."""
    nearest = np.sort(np.partition(distances, most_copies, axis=1)[:, : most_copies + 1], axis=1)
    inner, outer = nearest[:, :-1], nearest[:, 1:]
    is_before_a_gap = (inner < _MAX_DISTANCE) & (_GAP * (inner + _NOISE) < outer)
    radii: NDArray[np.float32] = np.where(is_before_a_gap, inner, -1).max(axis=1, initial=-1)
    return radii


def _distance(similarities: NDArray[np.float32]) -> NDArray[np.float32]:
    """The distance between unit vectors that have these dot products."""
    distances: NDArray[np.float32] = np.sqrt((2 - 2 * similarities).clip(min=0))
    return distances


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
