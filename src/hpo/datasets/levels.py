"""Chooses the range of values that becomes black to white, for a set of 12-bit, 16-bit or float images."""

from collections.abc import Iterable, Sequence

import numpy as np

from hpo.core.errors import InputError
from hpo.datasets.decoding import Levels, opened
from hpo.datasets.scans import Scan

STANDARD_LEVELS = ((0.0, 1.0), (0.0, 255.0), (0.0, 65535.0))
_IGNORED_FRACTION = 1e-4
"""Of each image's values at either end, so that a few dead or hot pixels do not decide the range."""


def range_of(file: str, bands: Sequence[int] | None = None) -> Levels | None:
    """The lowest and the highest value of one image, apart from its no-data value. None if it has no finite one."""
    with opened(file) as image:
        values = np.asarray(image.colours_and_alpha(bands)[0] if isinstance(image, Scan) else image, dtype=np.float32)
    values = values[np.isfinite(values)]
    if isinstance(image, Scan) and image.no_data is not None:
        # The tag is text, which some programs round to six digits.
        values = values[~np.isclose(values, np.float64(image.no_data), rtol=2e-6, atol=0)]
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


def require_same_levels(earlier: str, now: str) -> None:
    """Refuses to continue a sweep on another measured range. Both arguments are from `ImageSet.describe`.

    A sweep's fingerprint does not tell the standard ranges apart.
    """
    before, after = (description.partition(", from levels ")[2] for description in (earlier, now))
    if before and after and before != after:
        raise InputError(
            f"The sweep began with images that were scaled from the levels {before}, and they now measure {after}. "
            "To continue it on the same images, set data.levels to the `levels` in its exported model.json. Or start "
            "a new one with --set name=NEW_NAME."
        )
