"""The sweep in Optuna's terms: its samplers, its studies, and each parameter with its own values, scale and step."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler

from hpo.config.domains import Choice, Domain, Range
from hpo.config.parameters import Case
from hpo.config.space import Point, Space
from hpo.core.hyperparameter import Config
from hpo.core.metric import Metric

STARTUP_TRIALS = 6
"""Trials are drawn at random until this many have a result."""


def stateless_sampler(name: str, number: int, seed: int, *, ranks_early: bool) -> BaseSampler:
    """The sampler that `auto`, `tpe`, `gp` or `random` means for trial `number`.

    `auto` is TPE. Where it learns from the ranks of unfinished trials, every second trial stays random, since early
    ranks can mislead and a model never finds that out.
    """
    if name == "random" or (name == "auto" and ranks_early and number % 2 == 1):
        return RandomSampler(seed)
    with warnings.catch_warnings(action="ignore"):
        if name == "gp":
            return GPSampler(seed=seed, n_startup_trials=STARTUP_TRIALS, warn_independent_sampling=False)
        return TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS, multivariate=True, group=True)


def create_study(objectives: Sequence[Metric] = (), **options: Any) -> optuna.Study:
    """An in-memory study, since the ledger is what is stored. Without `objectives`, it minimises one value."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    directions: list[Any] = ["maximize" if objective.maximize else "minimize" for objective in objectives]
    with warnings.catch_warnings(action="ignore"):
        return optuna.create_study(directions=directions or ["minimize"], **options)


class OptunaSpace:
    """Translates between the sweep's configurations and the parameters of Optuna's trials.

    A parameter keeps its name. One with several cases is named `lr.cases.0`, `lr.cases.1` and so on, since Optuna
    wants a single distribution for each name. Constants are left out.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._distributions = {
            case.key: (".".join(map(str, case.key[1:])) if len(p.cases) > 1 else p.name, distribution_of(case.domain))
            for p in space.parameters
            for case in p.cases
            if case.domain.size > 1
        }

    def draw(self, trial: optuna.Trial, *, rounded: bool) -> Point:
        """Asks `trial` for each parameter that applies. `rounded` shortens floats to about four digits."""

        def suggest(_: str, case: Case) -> Any:
            domain = case.domain
            if case.key not in self._distributions:
                return next(iter(domain))
            name, distribution = self._distributions[case.key]
            if isinstance(distribution, CategoricalDistribution):
                assert isinstance(domain, Choice)
                chosen = trial.suggest_categorical(name, distribution.choices)
                return domain.values[distribution.choices.index(chosen)]
            assert isinstance(domain, Range) and isinstance(distribution, IntDistribution | FloatDistribution)
            ask: Any = trial.suggest_int if domain.integer else trial.suggest_float
            value = ask(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)
            return domain.snap(value) if rounded or domain.step else float(value)

        return self._space.draw(suggest)

    def describe(self, config: Config) -> dict[str, Any]:
        """The `params` and `distributions` with which `optuna.trial.create_trial` records this configuration."""
        params, distributions = {}, {}
        for case, value in self._space.locate(config) or ():
            if case.key in self._distributions:
                name, distribution = self._distributions[case.key]
                params[name], distributions[name] = _as_param(value, case.domain, distribution), distribution
        return {"params": params, "distributions": _Uncopied(distributions)}


class _Uncopied(dict[str, BaseDistribution]):
    """Optuna deep-copies each trial that is added to a study. These never change, and copying them is slow."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def as_choice(value: Any) -> Any:
    """Optuna's categorical values are scalars, so a list or a mapping stands as its text."""
    return str(value) if isinstance(value, list | dict) else value


def _as_param(value: Any, domain: Domain, distribution: Any) -> Any:
    """A value of `domain` in the form that `distribution` is sure to contain."""
    if isinstance(domain, Choice):
        return as_choice(domain.values[domain.values.index(value)])
    # A value from before the range got its step lies between two steps, and Optuna may round its last step down.
    return min(domain.snap(value), distribution.high) if domain.step else value


def distribution_of(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution([as_choice(value) for value in domain])
    high = domain.snap(domain.high) if domain.step else domain.high
    step = None if domain.log else domain.step  # Optuna has no steps on a log scale, so `draw` rounds to them.
    if domain.integer:
        return IntDistribution(int(domain.low), int(high), log=domain.log, step=int(step or 1))
    return FloatDistribution(domain.low, high, log=domain.log, step=step)
