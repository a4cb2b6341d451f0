"""Carries the trials of an earlier sweep over to a new one, which may have another space."""

import math
import random
from collections.abc import Sequence
from typing import Any

from hpo.config.domains import Choice, Range
from hpo.config.parameters import NO_START, Case
from hpo.config.space import Point, Space
from hpo.core.hyperparameter import Config
from hpo.core.metric import Metric
from hpo.core.trial import Trial
from hpo.search.rungs import percentiles_of
from hpo.storage.records import WarmStartTrial

_BEST_KEPT = 20
_OTHERS_KEPT = 60


def select_warm_start_trials(trials: Sequence[Trial], metric: Metric, names: Sequence[str]) -> list[WarmStartTrial]:
    """An earlier sweep's best trials and an even sample of the rest, best first, with their values for `names`."""
    percentiles = percentiles_of([trial for trial in trials if trial.replica_of is None], metric)
    ranked = sorted((t for t in trials if t.number in percentiles), key=lambda trial: percentiles[trial.number])
    others = ranked[_BEST_KEPT:]
    selected = []
    for trial in (*ranked[:_BEST_KEPT], *others[:: max(1, math.ceil(len(others) / _OTHERS_KEPT))]):
        if params := {name: trial.config[name] for name in names if name in trial.config}:
            selected.append(WarmStartTrial(params, round(percentiles[trial.number], 4)))
    return selected


def nearest_point(params: Config, space: Space, rng: random.Random) -> Point:
    """The point of `space` nearest to `params`. A parameter that they lack gets its `start` value, or else is drawn."""

    def choose(name: str, case: Case) -> Any:
        value, domain = params.get(name), case.domain
        if name in params and isinstance(domain, Choice) and value in domain:
            return domain.values[domain.values.index(value)]
        if _is_number(value) and isinstance(domain, Range):
            return domain.snap(min(max(params[name], domain.low), domain.high))
        if _is_number(value) and all(map(_is_number, domain)):
            return min(domain, key=lambda listed: abs(listed - params[name]))
        return domain.sample(rng) if case.start is NO_START else case.start

    return space.draw(choose)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
