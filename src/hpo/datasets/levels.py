"""Chooses the range of values that becomes black to white, for a set of 12-bit, 16-bit or float images."""

from collections.abc import Iterable, Sequence

import numpy as np

from hpo.datasets.decoding import Levels, opened
from hpo.datasets.scans import Scan

STANDARD_LEVELS = ((0.0, 1.0), (0.0, 255.0), (0.0, 65535.0))
_IGNORED_FRACTION = 1e-4
"""Of each image's values at either end, so that a few dead or hot pixels do not decide the range."""


def range_of(file: str, bands: Sequence[int] | None = None) -> Levels | None:
    """The lowest and the highest value of one image. None if it has no finite value."""
    with opened(file) as image:
        values = np.asarray(image.colours_and_alpha(bands)[0] if isinstance(image, Scan) else image, dtype=np.float32)
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    low, high = np.quantile(values, [_IGNORED_FRACTION, 1 - _IGNORED_FRACTION], method="nearest").tolist()
    return low, high


def common_levels(ranges: Iterable[Levels]) -> Levels | None:
    """The range that holds all of these, widened to a standard one if it fills over half of that."""
    ends = [end for each in ranges for end in each]
    if not ends or (low := min(ends)) == (high := max(ends)):
        return None
    return next((each for each in STANDARD_LEVELS if low >= 0 and high <= each[1] < 2 * (high - low)), (low, high))
