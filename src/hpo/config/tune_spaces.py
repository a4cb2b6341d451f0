"""Writes Tune's and Optuna's distributions as entries of a sweep file's `parameters`.

They are recognised by their attributes, so that neither library is imported.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

GRID = "grid_search"
"""The one key of the dict that tune.grid_search returns. In a sweep file, it lists values as `values` does."""
FORM_KEYS = frozenset(("value", "values", GRID, "min", "max", "cases"))
"""Each parameter that is written as a mapping has one of these."""


def is_distribution(value: Any) -> bool:
    return type(value).__module__ in ("ray.tune.search.sample", "optuna.distributions")


def is_tune_space(space: Mapping[str, Any]) -> bool:
    """Whether the dict is written as for Tune: with a distribution or a grid, and with none of a sweep file's forms."""

    def leaves(value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping) and FORM_KEYS.isdisjoint(value):
            for each in value.values():
                yield from leaves(each)
        else:
            yield value

    found = [leaf for value in space.values() for leaf in leaves(value)]
    forms = [leaf for leaf in found if isinstance(leaf, Mapping)]
    return all(GRID in form for form in forms) and (bool(forms) or any(map(is_distribution, found)))


def is_grid(parameters: Any) -> bool:
    """Whether all that varies is written as `grid_search`, so that Tune would try each combination."""
    entries = parameters.values() if isinstance(parameters, dict) else ()
    varied = [entry for entry in entries if isinstance(entry, list | dict) and "value" not in entry]
    return bool(varied) and all(isinstance(entry, dict) and GRID in entry for entry in varied)


def entry_of(distribution: Any) -> dict[str, Any]:
    """The entry that takes the same values. Raises a ValueError if there is none."""
    for listing in ("categories", "choices"):
        if hasattr(distribution, listing):
            return {"values": list(getattr(distribution, listing))}
    if hasattr(distribution, "low"):
        low, high, is_whole = distribution.low, distribution.high, isinstance(distribution.low, int)
        return _range(low, high, is_log=distribution.log, step=distribution.step, is_whole=is_whole)
    if hasattr(distribution, "func"):
        raise ValueError(
            "tune.sample_from runs code that hpo cannot search over. Give a range or a list, with `when` or "
            "`constraints` for rules, or work the value out in the trainable."
        )
    sampler = distribution.get_sampler()
    step = getattr(sampler, "q", None)
    sampler = getattr(sampler, "sampler", sampler)  # A quantised sampler wraps another.
    if hasattr(sampler, "sd"):
        raise ValueError(
            "tune.randn has no bounds, and hpo searches between two. Write a range, such as "
            f"tune.uniform({sampler.mean - 2 * sampler.sd:g}, {sampler.mean + 2 * sampler.sd:g})."
        )
    low, high, is_whole = distribution.lower, distribution.upper, type(distribution).__name__ == "Integer"
    if is_whole and step in (None, 1):
        high -= 1
    elif is_whole:  # With a step, Tune draws its multiples, and includes the upper bound.
        low, high = math.ceil(low / step) * step, high // step * step
    return _range(low, high, is_log=str(sampler) == "LogUniform", step=step, is_whole=is_whole)


def _range(low: float, high: float, *, is_log: bool, step: float | None, is_whole: bool) -> dict[str, Any]:
    entry: dict[str, Any] = (
        {"min": low, "max": high, "type": "int"} if is_whole else {"min": float(low), "max": float(high)}
    )
    if is_log:
        entry["log"] = True
    if step is not None and not (is_whole and step == 1):
        entry["q"] = step
    return entry
