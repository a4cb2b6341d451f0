"""Says what to write in place of a Python object that has no meaning in a sweep file.

Tune's and Optuna's distributions are recognised by their attributes, so that neither library is imported.
"""

import json
from typing import Any


def explain_foreign_value(value: Any) -> str:
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if library == "ray" and hasattr(value, "categories"):
        return f"tune.choice has no meaning here. Write the list itself: {value.categories!r}."
    if library == "ray" and hasattr(value, "func"):
        return "tune.sample_from has no meaning here. Give a range or a list, with `when` or `constraints` for rules."
    if library == "ray" and hasattr(value, "lower"):
        return f"Tune's distributions have no meaning here. Write {_tune_range(value)}."
    if library == "optuna" and hasattr(value, "choices"):
        return f"Optuna's distributions have no meaning here. Write the list itself: {list(value.choices)!r}."
    if library == "optuna" and hasattr(value, "low"):
        spelling = _range(value.low, value.high, log=value.log, step=value.step, whole=isinstance(value.low, int))
        return f"Optuna's distributions have no meaning here. Write {spelling}."
    if callable(value):
        return (
            f"{value!r} has no meaning in a sweep file. Give a function that is defined at the top level of a file, "
            "or a name as text that your code looks up."
        )
    return (
        f"An object of type {kind.__name__} has no meaning in a sweep file. Give a number, text, a boolean, None, a "
        'list of choices, or a range such as {"min": 0, "max": 1}.'
    )


def _tune_range(domain: Any) -> str:
    sampler = domain.get_sampler()
    step = getattr(sampler, "q", None)
    sampler = getattr(sampler, "sampler", sampler)  # A quantised sampler wraps another.
    if hasattr(sampler, "sd"):
        reach = 2 * sampler.sd
        return f"an even range, such as {_range(sampler.mean - reach, sampler.mean + reach, log=False, step=step)}"
    whole = type(domain).__name__ == "Integer"
    excludes_upper = whole and step in (None, 1)
    is_log = str(sampler) == "LogUniform"
    return _range(domain.lower, domain.upper - excludes_upper, log=is_log, step=step, whole=whole)


def _range(low: float, high: float, *, log: bool, step: float | None, whole: bool = False) -> str:
    """A range as it is written in `hpo.run`'s dict."""
    keys: dict[str, Any] = {"min": low, "max": high}
    if log:
        keys["log"] = True
    if step is not None and not (whole and step == 1):
        keys["q"] = step
    if whole:
        keys["type"] = "int"
    return json.dumps(keys, default=float).replace("true", "True")
