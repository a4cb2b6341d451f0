"""The Optuna samplers, ours among them. Imported only once there are results to learn from."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from hpo.search.samplers.observations import Observations
from hpo.search.samplers.transform import Array, Axis, SearchSpaceTransform

_TRIES = 12
_WORST = 1.0


class SurrogateSampler(BaseSampler):
    """Each trial gets the next of the surrogate's candidates.

    It learns from the ledger and not from its study, whose trials would have to be rebuilt at each
    proposal: every new result changes the ranks of the earlier ones.
    """

    def __init__(self, cube: SearchSpaceTransform, rank: Callable[[], Array]) -> None:
        self._cube, self._rank = cube, rank
        self._candidates: list[Array] = []

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return _distributions(self._cube)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self._candidates = self._candidates or list(self._rank())
        return _params(self._cube, self._candidates.pop(0))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not in the sweep's space.")


def ask_surrogate(cube: SearchSpaceTransform, rank: Callable[[], Array]) -> Iterator[list[float]]:
    # Its further tries are nearly free, which helps where a constraint cuts off the most promising corner.
    return _ask(_study(SurrogateSampler(cube, rank)), cube, 8 * _TRIES)


def ask_stock(
    name: str, seed: int, cube: SearchSpaceTransform, points: Array, evidence: Observations
) -> Iterator[list[float]]:
    """A paused trial is COMPLETE here, because TPE learns nothing from a RUNNING one and ranks a PRUNED one last."""
    with warnings.catch_warnings(action="ignore"):
        if name == "gp":
            study = _study(optuna.samplers.GPSampler(seed=seed, n_startup_trials=0, warn_independent_sampling=False))
        else:
            study = _study(optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=True, group=True))
    distributions = _distributions(cube)
    for point, share in zip(points, evidence.shares_ahead.tolist(), strict=True):
        params = _params(cube, point)
        state, value = (TrialState.RUNNING, None) if math.isnan(share) else (TrialState.COMPLETE, share)
        own = {name: distributions[name] for name in params}
        study.add_trial(create_trial(state=state, value=value, params=params, distributions=own))
    return _ask(study, cube, _TRIES)


def _study(sampler: BaseSampler) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(sampler=sampler)


def _ask(study: optuna.Study, cube: SearchSpaceTransform, tries: int) -> Iterator[list[float]]:
    for _ in range(tries):
        with warnings.catch_warnings(action="ignore"):
            asked = study.ask(_distributions(cube))
        params = asked.params
        yield [params[axis.name] / (axis.levels - 1 if axis.levels else 1) for axis in cube.axes]
        study.tell(asked, _WORST)  # It was invalid or a repeat, so the next draw should look elsewhere.


def _distributions(cube: SearchSpaceTransform) -> dict[str, BaseDistribution]:
    return {axis.name: _distribution(axis) for axis in cube.axes}


def _distribution(axis: Axis) -> BaseDistribution:
    if not axis.levels:
        return FloatDistribution(0, 1)
    return IntDistribution(0, axis.levels - 1) if axis.ordered else CategoricalDistribution(range(axis.levels))


def _params(cube: SearchSpaceTransform, point: Array) -> dict[str, Any]:
    places = ((axis, place) for axis, place in zip(cube.axes, point.tolist(), strict=True) if not math.isnan(place))
    return {axis.name: round(place * (axis.levels - 1)) if axis.levels else place for axis, place in places}
