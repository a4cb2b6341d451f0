"""Searches all the images for other shots before they are split, if there are weights and time for that."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hpo.core.errors import NoResultError
from hpo.core.formatting import duration
from hpo.core.hashing import digest
from hpo.datasets.arrays import PixelFile, Pixels, Rows
from hpo.datasets.decoded import DecodedImages, ShotsUncheckedError
from hpo.datasets.feature_cache import FeatureCache
from hpo.datasets.source import ProgressCallback
from hpo.models.backbones.catalogue import DINOV2_SMALL
from hpo.models.backbones.hub import HubError
from hpo.models.backbones.published import fetch_catalogued

_VERSION = 1
"""Raised whenever the search would give another result, so that no cache serves the earlier one."""
_SHARE_OF_BUDGET, _SECONDS_WITHOUT_BUDGET = 0.25, 600
_BATCH_SIZE, _TIMED_BATCHES = 64, 4
_DISTANCES_PER_IMAGE = 300_000
"""So many distances between features cost as much as the features of one image."""


def find_shots(
    decoded: DecodedImages,
    pixels_digest: str,
    *,
    budget_seconds: float | None,
    progress: ProgressCallback,
    note: Callable[[str], None],
) -> Rows:
    """A number for each image, which it shares with its other shots. The result is kept in the feature cache.

    Raises:
        ShotsUncheckedError: There are no weights, or the search would take too much of `budget_seconds`.
    """
    _, distinct, inverse = np.unique(decoded.keys.pixels, return_index=True, return_inverse=True)
    cache = shot_cache(pixels_digest, len(inverse))
    if stored := cache.read(0):
        return np.frombuffer(stored, np.int64)
    try:
        weights = fetch_catalogued(DINOV2_SMALL, note)
    except HubError:
        raise ShotsUncheckedError(f"that needs the weights of {DINOV2_SMALL}, which could not be downloaded") from None
    seconds = _SHARE_OF_BUDGET * budget_seconds if budget_seconds else _SECONDS_WITHOUT_BUDGET
    try:
        groups: Rows = _search(decoded.pixels, distinct, weights, seconds, progress)[inverse]
    except NoResultError:  # From `progress`, which gives up on work that would outlast the budget.
        raise ShotsUncheckedError("reading the images left too little of budget.time") from None
    cache.write(0, groups.tobytes())
    return groups


def shot_cache(pixels_digest: str, images: int) -> FeatureCache:
    """Its one row is the result of `find_shots`."""
    return FeatureCache(digest("shots", _VERSION, pixels_digest), rows=1, row_bytes=8 * images)


def _search(pixels: Pixels | PixelFile, rows: Rows, weights: Path, seconds: float, progress: ProgressCallback) -> Rows:
    # Imported here, so that a run whose result is cached does without torch.
    import torch

    from hpo.vision.shots.features import EarlyFeatures
    from hpo.vision.shots.neighbours import group_shots

    features_of, features, fastest = EarlyFeatures(weights), [], np.inf
    for start in progress(range(len(rows)), len(rows), "Looking for other shots"):
        if start % _BATCH_SIZE:
            continue
        began = time.perf_counter()
        features.append(features_of(pixels[rows[start : start + _BATCH_SIZE]]))
        fastest = min(fastest, (time.perf_counter() - began) / len(features[-1]))
        # Comparing an image with its neighbour takes about as long as computing its features.
        needed = fastest * len(rows) * (2 + len(rows) / _DISTANCES_PER_IMAGE)
        if len(features) == _TIMED_BATCHES and needed > seconds:
            enough = duration(needed / _SHARE_OF_BUDGET)
            raise ShotsUncheckedError(f"that needs a new sweep with a budget.time of over {enough}")
    return group_shots(torch.cat(features), pixels, rows, progress)
