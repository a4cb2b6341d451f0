"""Ranks candidates by the improvement that they promise for their cost."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from hpo.search.samplers.gaussian import GaussianProcess, log_expected_improvement
from hpo.search.samplers.observations import Observations
from hpo.search.samplers.transform import Array, SearchSpaceTransform

_CANDIDATES = 256
_PARENTS = 5
_COST_POWER = 0.5
_GUIDE_WEIGHT = 0.5
"""How much an earlier sweep counts until this one has results. Those can raise it, or bring it to nothing."""


class Guide:
    """What an earlier sweep expects of each point."""

    def __init__(self, cube: SearchSpaceTransform, points: Array, shares_ahead: Sequence[float]) -> None:
        self.best = points[:_PARENTS]
        self._model = GaussianProcess(cube.features(points), cube.owners, _normal_scores(np.array(shares_ahead)))

    def expect(self, features: Array) -> Array:
        return self._model.predict(features)[0]


def rank_candidates(
    cube: SearchSpaceTransform,
    points: Array,
    evidence: Observations,
    costs: Array | None,
    guide: Guide | None,
    rng: np.random.Generator,
) -> Array:
    """`points` and `costs` belong to the trials in `evidence`. Returns new points, the most promising first."""
    parents = points[:_PARENTS] if guide is None else np.concatenate([points[:_PARENTS], guide.best])
    nearby = cube.near(parents[rng.integers(len(parents), size=_CANDIDATES // 2)], rng)
    candidates = np.concatenate([nearby, cube.anywhere(_CANDIDATES // 2, rng)])
    tried, asked = cube.features(points), cube.features(np.concatenate([points[:_PARENTS], candidates]))
    leaders = len(asked) - len(candidates)

    expected, hoped = (np.zeros(len(each)) if guide is None else guide.expect(each) for each in (tried, asked))
    # A trial with no result yet counts as average, which keeps parallel workers apart.
    scores = _normal_scores(np.nan_to_num(evidence.shares_ahead, nan=0.5))
    model = GaussianProcess(tried, cube.owners, scores - _GUIDE_WEIGHT * expected, _GUIDE_WEIGHT * expected)
    means, deviations = model.predict(asked, _GUIDE_WEIGHT * hoped)
    means += _GUIDE_WEIGHT * hoped
    worth = log_expected_improvement(means, deviations, means[:leaders].max())
    if costs is not None and (known := costs > 0).any():
        worth -= _COST_POWER * asked @ _slopes(tried[known], np.log(costs[known]))
    return np.asarray(candidates[np.argsort(-worth[leaders:], kind="stable")])


def _normal_scores(shares_ahead: Array) -> Array:
    """Higher is better. Ranks make the model blind to the metric's scale and to outliers."""
    return -np.array([NormalDist().inv_cdf(share) for share in np.clip(shares_ahead, 1e-3, 1 - 1e-3).tolist()])


def _slopes(features: Array, values: Array) -> Array:
    """Ridge regression."""
    centred = features - features.mean(axis=0)
    return np.asarray(np.linalg.solve(centred.T @ centred + 0.1 * np.eye(centred.shape[1]), centred.T @ values))
