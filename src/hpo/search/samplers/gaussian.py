"""A small Gaussian process, in numpy: Optuna's own needs torch, and far longer for a fit."""

import math

import numpy as np
from numpy.typing import NDArray

from hpo.search.samplers.transform import Array

_FITTING_STEPS = 5
_NOISE = 0.3


class GaussianProcess:
    """Matérn 3/2, with a length scale for each axis. It expects values with a spread of about 1."""

    def __init__(self, features: Array, owners: NDArray[np.int_], values: Array, trend: Array | None = None) -> None:
        """`trend` is a further feature, on which the values may depend linearly."""
        axes = int(owners.max()) + 1
        # The logarithms of each axis's 1 / length scale², then of the noise. Length scales are expected
        # to grow with the root of the dimension (Hvarfner et al., 2024).
        expected = np.append(np.full(axes, -math.log(axes / 4)), math.log(_NOISE))
        variances = np.append(np.full(axes, 4.0), 1.0)
        self._trend = np.zeros(len(values)) if trend is None else trend
        linear = 1 + np.outer(self._trend, self._trend)
        logs = expected.copy()
        for step in range(_FITTING_STEPS + 1):
            self._scales, noise = np.exp(logs[:-1] / 2)[owners], math.exp(logs[-1])
            self._points = points = features * self._scales
            distances = _distances(points, points)
            decay = np.exp(-distances)
            self._precision = np.linalg.inv((1 + distances) * decay + linear + noise * np.eye(len(values)))
            self._weights = self._precision @ values
            if step == _FITTING_STEPS:
                break
            # A bounded step up the gradient of the log posterior.
            misfit = np.outer(self._weights, self._weights) - self._precision
            pull = -1.5 * misfit * decay
            by_feature = np.square(points).T @ pull.sum(axis=1) - (points * (pull @ points)).sum(axis=0)
            gradient = np.append(np.bincount(owners, by_feature), noise * np.trace(misfit) / 2)
            bound = 1.2 * 0.75**step
            logs += np.clip(2 * (gradient - (logs - expected) / variances), -bound, bound)

    def predict(self, features: Array, trend: Array | None = None) -> tuple[Array, Array]:
        """The mean and the standard deviation at each point."""
        trend = np.zeros(len(features)) if trend is None else trend
        distances = _distances(features * self._scales, self._points)
        covariances = (1 + distances) * np.exp(-distances) + 1 + np.outer(trend, self._trend)
        variances = 2 + np.square(trend) - ((covariances @ self._precision) * covariances).sum(axis=1)
        return covariances @ self._weights, np.sqrt(np.maximum(variances, 1e-9))


def log_expected_improvement(means: Array, deviations: Array, best: float) -> Array:
    leads = (means - best) / deviations
    chances = np.array([math.erfc(-lead / math.sqrt(2)) / 2 for lead in leads.tolist()])
    gains = deviations * (leads * chances + np.exp(-np.square(leads) / 2) / math.sqrt(2 * math.pi))
    return np.asarray(np.log(np.maximum(gains, 1e-300)))


def _distances(these: Array, those: Array) -> Array:
    squares = np.square(these).sum(axis=1)[:, None] + np.square(those).sum(axis=1) - 2 * these @ those.T
    return np.asarray(np.sqrt(3 * np.maximum(squares, 0)))
