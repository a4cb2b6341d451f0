"""The samplers `auto`, `tpe` and `gp`, which fit a model to the results so far and keep no state.

Their study is built anew for each suggestion, because every result changes the ranks of the earlier trials. A trial's
value in it is its percentile among the trials, which does not favour those that were trained longer. A paused trial is
COMPLETE there, since TPE counts a RUNNING one as bad and ranks a PRUNED one below all COMPLETE ones.
"""

import math
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from hpo.config.settings import Search
from hpo.config.space import Point, Space
from hpo.core.trial import Trial
from hpo.search.rungs import Rungs
from hpo.search.samplers.study import STARTUP_TRIALS, OptunaSpace, create_study, stateless_sampler

_WARM_START_UNTIL = 12
"""An earlier sweep's trials are in the study until this sweep has this many results of its own."""
_BEST_KEPT = _OTHERS_KEPT = 40
"""The study holds the best trials and a sample of the rest, so a suggestion costs the same in a sweep of any length."""
_MODEL_TRIES, _RANDOM_TRIES = 12, 100


class ModelBasedStudy:
    def __init__(self, search: Search, space: Space, warm_start: Sequence[tuple[Point, float]]) -> None:
        """`warm_start` has an earlier sweep's trials, each with its percentile there."""
        self._sampler, self._space = search.sampler, OptunaSpace(space)
        self._ranks_early = search.early_stopping != "none"
        self._warm_start = [(self._space.describe(point.config), percentile) for point, percentile in warm_start]
        self._described: dict[int, dict[str, Any]] = {}

    def points(self, number: int, seed: int, rungs: Rungs) -> Iterator[Point]:
        """Suggestions for trial `number`. Taking another one means that the one before was invalid or a repeat."""
        percentiles = rungs.percentiles()
        warm_start = self._warm_start if len(percentiles) < _WARM_START_UNTIL else []
        sampler = stateless_sampler(self._sampler, number, seed, ranks_early=self._ranks_early)
        if len(percentiles) + len(warm_start) >= STARTUP_TRIALS and not isinstance(sampler, RandomSampler):
            study = create_study(sampler=sampler)
            study.add_trials(create_trial(value=percentile, **params) for params, percentile in warm_start)
            study.add_trials(self._observations(rungs, percentiles, random.Random(seed)))
            yield from self._ask(study, _MODEL_TRIES)
        yield from self._ask(create_study(sampler=RandomSampler(seed)), _RANDOM_TRIES)

    def _observations(self, rungs: Rungs, percentiles: dict[int, float], rng: random.Random) -> Iterator[FrozenTrial]:
        ranked = sorted((t for t in rungs.trials if t.number in percentiles), key=lambda t: percentiles[t.number])
        best, others = ranked[:_BEST_KEPT], ranked[_BEST_KEPT:]
        # In the order of their start, since TPE gives recent trials more weight.
        for trial in sorted([*best, *rng.sample(others, min(len(others), _OTHERS_KEPT))], key=lambda t: t.number):
            # Under a time budget, `auto` counts a trial that is twice as slow as usual as ranking half as high.
            value = percentiles[trial.number] * (rungs.relative_cost(trial) if self._sampler == "auto" else 1)
            yield create_trial(value=value, **self._describe(trial))
        # Trials that have no result yet keep the suggestions for parallel workers apart.
        for trial in [trial for trial in rungs.trials if trial.number not in percentiles][-_OTHERS_KEPT:]:
            yield create_trial(state=TrialState.RUNNING, **self._describe(trial))

    def _describe(self, trial: Trial) -> dict[str, Any]:
        if trial.number not in self._described:
            self._described[trial.number] = self._space.describe(trial.config)
        return self._described[trial.number]

    def _ask(self, study: optuna.Study, tries: int) -> Iterator[Point]:
        for _ in range(tries):
            with warnings.catch_warnings(action="ignore"):
                asked = study.ask()
                point = self._space.draw(asked, rounded=True)
            yield point
            study.tell(asked, math.inf)  # The worst value, so that the next draw looks elsewhere.
