"""Our domains as Optuna's distributions."""

from typing import Any

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from hpo.spec.domains import Choice, Domain
from hpo.spec.parameters import Case


def name_of(case: Case) -> str:
    """Each case has a name of its own, since Optuna wants one distribution for a name."""
    return ".".join(map(str, case.key[1:]))


def distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice):
        # A list of numbers has an order that a sampler can learn from.
        indices = range(len(domain.values))
        return IntDistribution(0, indices[-1]) if _is_ordered(domain) else CategoricalDistribution(indices)
    if domain.step and not domain.log:
        return IntDistribution(0, int(domain.size) - 1)
    return FloatDistribution(domain.low, domain.high, log=domain.log)


def suggest(trial: Trial, case: Case) -> Any:
    name, drawn = name_of(case), distribution(case.domain)
    if isinstance(drawn, CategoricalDistribution):
        return trial.suggest_categorical(name, drawn.choices)
    if isinstance(drawn, IntDistribution):
        return trial.suggest_int(name, drawn.low, drawn.high)
    assert isinstance(drawn, FloatDistribution)
    return trial.suggest_float(name, drawn.low, drawn.high, log=drawn.log)


def encode(domain: Domain, value: Any) -> float:
    if isinstance(domain, Choice):
        return _values(domain).index(value)
    if domain.step and not domain.log:
        return round((domain.snap(value) - domain.low) / domain.step)
    return float(value)


def decode(domain: Domain, code: Any) -> Any:
    if isinstance(domain, Choice):
        return _values(domain)[code]
    return domain.snap(domain.low + code * domain.step if domain.step and not domain.log else code)


def _is_ordered(choice: Choice) -> bool:
    return len(choice.values) > 2 and all(type(value) in (int, float) for value in choice.values)


def _values(choice: Choice) -> list[Any]:
    return sorted(choice.values) if _is_ordered(choice) else list(choice.values)
