"""Proposes the next configuration: Optuna samples it from a study built afresh from the ledger."""

import random
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, create_trial
from optuna.trial import TrialState as OptunaState

from hpo.domain.job import derive_seed
from hpo.domain.trial import BROKEN, Trial
from hpo.search.encoding import decode, distribution, encode, name_of, suggest
from hpo.search.halving import Ladder
from hpo.spec.building import candidates, start_candidates
from hpo.spec.parameters import Case
from hpo.spec.space import Point, Space, identity

_RANDOM_TRIALS = 8
_SAMPLER_TRIES = 12
_WORST = 1.0


class Proposer:
    def __init__(self, space: Space, sampler: str, seed: int) -> None:
        self.space, self.sampler, self.seed = space, sampler, seed
        self._identities: dict[int, str] = {}
        self._encoded: dict[int, tuple[dict[str, Any], dict[str, BaseDistribution]]] = {}
        self._exhausted = False

    def propose(self, trials: Sequence[Trial], ladder: Ladder) -> Point | None:
        """A valid point that no trial has had, or None if there is none left."""
        if self._exhausted:
            return None
        for trial in trials:
            if trial.number not in self._identities:
                self._identities[trial.number] = identity(self.space.complete(trial.config))
        tried = set(self._identities.values())
        # A seeded sampler repeats its draws in each new process, so each trial has a seed of its own.
        seed = derive_seed(self.seed, "proposal", len(trials))
        rng = random.Random(seed)

        points: Iterator[Point] = self.space.points() if self.sampler == "grid" else candidates(self.space, rng)
        if self.sampler != "grid":
            points = chain(self._from_optuna(ladder, seed), points)
        if self.space.has_start and not any(trial.uses_budget for trial in trials):
            points = chain(start_candidates(self.space, rng), points)
        for point in points:
            if identity(point.config) not in tried and self.space.rejection(point.config) is None:
                return point
        self._exhausted = True
        return None

    def _from_optuna(self, ladder: Ladder, seed: int) -> Iterator[Point]:
        observed = [] if self.sampler == "random" else self._observations(ladder)
        learning = sum(trial.state is OptunaState.COMPLETE for trial in observed) >= _RANDOM_TRIALS
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            study = optuna.create_study(
                sampler=self._sampler(seed) if learning else optuna.samplers.RandomSampler(seed)
            )
            study.add_trials(observed if learning else [])
        for _ in range(_SAMPLER_TRIES):
            asked = study.ask()

            def choose(name: str, case: Case, asked: optuna.Trial = asked) -> Any:
                if case.domain.size == 1:
                    return next(iter(case.domain))
                return decode(case.domain, suggest(asked, case))

            with warnings.catch_warnings(action="ignore"):
                point = self.space.draw(choose)
            yield point
            study.tell(asked, _WORST)  # It was invalid or a repeat, so the next draw should look elsewhere.

    def _sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        if self.sampler == "gp":
            return optuna.samplers.GPSampler(seed=seed, n_startup_trials=0, warn_independent_sampling=False)
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=True, group=True)

    def _observations(self, ladder: Ladder) -> list[FrozenTrial]:
        """Each trial's value is its rank: by the rung that it reached, then by its score at that rung.

        Scores from different rungs never meet, and a paused trial is COMPLETE, because TPE learns
        nothing from a RUNNING one and ranks every PRUNED one last.
        """
        standings = {t.number: ladder.standing(t) for t in ladder.trials if t.state not in BROKEN}
        order = sorted((-rung, place, number) for number, (rung, place) in standings.items() if rung >= 0)
        values = {number: rank / len(order) for rank, (*_, number) in enumerate(order)}
        observed = []
        for trial in ladder.trials:
            params, distributions = self._encode(trial)
            value = _WORST if trial.state in BROKEN else values.get(trial.number)
            state = OptunaState.RUNNING if value is None else OptunaState.COMPLETE
            observed.append(create_trial(state=state, value=value, params=params, distributions=distributions))
        return observed

    def _encode(self, trial: Trial) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
        if trial.number not in self._encoded:
            drawn = [(case, value) for case, value in self.space.locate(trial.config) or () if case.domain.size > 1]
            self._encoded[trial.number] = (
                {name_of(case): encode(case.domain, value) for case, value in drawn},
                {name_of(case): distribution(case.domain) for case, _ in drawn},
            )
        return self._encoded[trial.number]
