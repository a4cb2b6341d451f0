"""Compares each image with its nearest neighbour by some features, to find its other shots."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpo.datasets.arrays import PixelFile, Pixels, Rows
from hpo.datasets.duplicates import connect, equal_pairs
from hpo.datasets.source import ProgressCallback, no_progress
from hpo.vision.shots.alignment import are_same_scene

_QUERIES_AT_ONCE, _PAIRS_AT_ONCE = 512, 64
_TRIES_FOR_TWO_GROUPS = _NEIGHBOURS_OF_A_TEST_IMAGE = 3
_FEWEST_TRACKED_PAIRS = 1_000
_FRUITFUL_SHARE, _CHEAP_COMPARISONS = 0.25, 500
"""All images go on to their next neighbours after a round with so many matches for each image, and also until so many
comparisons have been made, which takes a second."""


def group_shots(features: Tensor, pixels: Pixels | PixelFile, rows: Rows, progress: ProgressCallback) -> Rows:
    """A number for each of the `rows`, which it shares with its other shots.

    Each image is compared with its nearest neighbour. A group that has grown then goes on to its nearest neighbours
    outside itself, and so do all images while many comparisons succeed. Thus a set without shots costs one comparison
    an image, and a long video is still joined.
    """
    points, groups = _whitened(features), np.arange(len(rows))
    searching, compared = groups, np.empty((0, 2), np.int64)
    while len(searching):
        pairs = _first_few(_nearest_of_other_groups(points, searching, groups, compared), groups)
        track = progress if len(pairs) > _FEWEST_TRACKED_PAIRS else no_progress
        matches = pairs[np.fromiter(track(_verdicts(pixels, rows[pairs]), len(pairs), "Comparing neighbours"), bool)]
        groups, compared = connect(len(rows), equal_pairs(groups + 1), matches), np.concatenate([compared, pairs])
        is_fruitful = len(matches) > _FRUITFUL_SHARE * len(rows)
        all_go_on = len(pairs) > 0 and (is_fruitful or len(compared) < _CHEAP_COMPARISONS)
        searching = np.flatnonzero(all_go_on | np.isin(groups, groups[matches]))
    return groups


def have_other_shots(
    features: Tensor, pixels: Pixels | PixelFile, rows: Rows, seen: Rows, is_out_of_time: Callable[[], bool]
) -> list[bool]:
    """For each of the `rows` that there is time for, whether one of the `seen` rows is another shot of it.

    `features` has those of `rows` first, and then those of `seen`.
    """
    queries, known = _whitened(features).split([len(rows), len(seen)])
    found: list[bool] = []
    for start in range(0, len(rows), _PAIRS_AT_ONCE):
        if is_out_of_time():
            break
        some = slice(start, start + _PAIRS_AT_ONCE)
        nearest = (queries[some] @ known.T).topk(min(_NEIGHBOURS_OF_A_TEST_IMAGE, len(seen))).indices.numpy()
        has_shot = np.zeros(len(nearest), bool)
        for neighbours in nearest.T:
            pairs = np.column_stack([rows[some], seen[neighbours]])
            has_shot[~has_shot] = list(_verdicts(pixels, pairs[~has_shot]))
        found += has_shot.tolist()
    return found


def _whitened(features: Tensor) -> Tensor:
    """Unit vectors in which what many images share, such as their class or their lighting, counts for little."""
    points = (features - features.mean(dim=0)) / (features.std(dim=0, correction=0) + 1e-6)
    variances, directions = torch.linalg.eigh((points.T @ points).double() / len(points))
    return F.normalize(points @ (directions / (variances + 1).sqrt()).float(), dim=1)


def _nearest_of_other_groups(points: Tensor, searching: Rows, groups: Rows, compared: Rows) -> Rows:
    """Pairs each `searching` point with its nearest in another group that it has not been `compared` with.

    `searching` is sorted. The closest pairs come first.
    """
    numbers, best = torch.from_numpy(groups), []
    for some in np.array_split(searching, math.ceil(len(searching) / _QUERIES_AT_ONCE)):
        similarities = (points[some] @ points.T).masked_fill_(numbers[some, None] == numbers, -torch.inf)
        queries, tried = compared[np.isin(compared[:, 0], some)].T
        similarities[some.searchsorted(queries), tried] = -torch.inf
        best.append(similarities.max(dim=1))
    highest, nearest = (torch.cat(parts).numpy() for parts in zip(*best, strict=True))
    order = np.argsort(-highest, kind="stable")[: np.isfinite(highest).sum()]
    return np.column_stack([searching, nearest])[order]


def _first_few(pairs: Rows, groups: Rows) -> Rows:
    """The first few pairs between any two groups. One match is enough to join them."""
    tries, is_chosen = Counter[frozenset[int]](), []
    for both in map(frozenset, groups[pairs].tolist()):
        tries[both] += 1
        is_chosen.append(tries[both] <= _TRIES_FOR_TWO_GROUPS)
    chosen: Rows = pairs[np.array(is_chosen, bool)]
    return chosen


def _verdicts(pixels: Pixels | PixelFile, pairs: Rows) -> Iterator[bool]:
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        first, second = (torch.from_numpy(pixels[rows]) for rows in pairs[start : start + _PAIRS_AT_ONCE].T)
        yield from are_same_scene(first, second).tolist()
