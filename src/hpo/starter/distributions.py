"""W&B's distributions as ranges of real values."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from hpo.domain.errors import suggest
from hpo.domain.hyperparameter import Hyperparameter, as_number, show

_UNIFORM = ("uniform", "log_uniform", "log_uniform_values")
_SHAPED = ("normal", "log_normal", "beta")
_KINDS = (
    *_UNIFORM,
    *_SHAPED,
    *(f"q_{kind}" for kind in (*_UNIFORM, *_SHAPED)),
    *("int_uniform", "inv_log_uniform", "inv_log_uniform_values"),
)
RANGE_KEYS = ("min", "max", "q", "mu", "sigma", "a", "b")

Note = Callable[[str], None]


def to_range(entry: Mapping[str, Any], declared: Hyperparameter, note: Note) -> dict[str, Any]:
    """Raises a ValueError that says why, if `entry` gives the parameter no range."""
    if declared.kind not in (int, float):
        raise ValueError(f"a range needs numbers, and {declared.name} takes {declared.allowed}")
    whole = all(type(entry.get(bound)) is int for bound in ("min", "max"))
    kind = str(entry.get("distribution", "int_uniform" if whole else "uniform")).strip().lower()
    if kind not in _KINDS:
        raise ValueError(f"W&B has no distribution '{kind}'. {suggest(kind, _KINDS)}")
    try:
        low, high = _bounds(kind.removeprefix("q_"), entry, note)
    except OverflowError:
        raise ValueError(f"{kind} takes exponents, and these are too large. Did you mean log_uniform_values?") from None
    log = "log" in kind
    if low > high:
        raise ValueError("min is above max")
    if log and low <= 0:
        raise ValueError("a log range starts above 0")

    step = _number(entry, "q", 1) if kind.startswith("q_") else None
    if step is None and "q" in entry:
        note(f"q is left out, since only the q_ distributions use it and this is {kind}")
    if step is None and (kind == "int_uniform" or declared.kind is int):
        low, high, step = math.ceil(low), math.floor(high), 1
    if step is not None:
        if step <= 0 or (declared.kind is int and step % 1):
            raise ValueError(f"q is {show(step)}, which is no step for {declared.name}")
        # W&B rounds to multiples of q, where a range here counts its steps from min.
        low, high = max(round(low / step), 1 if log else -math.inf) * step, round(high / step) * step
    low, high = _within(low, high, step, declared, note)

    def tidy(number: float) -> float:
        return int(number) if number == int(number) else float(f"{number:.10g}")

    converted: dict[str, Any] = {"min": tidy(low), "max": tidy(high)}
    if log:
        converted["log"] = True
    if step and not (step == 1 and declared.kind is int):
        converted["q"] = tidy(step)
    return converted


def _bounds(kind: str, entry: Mapping[str, Any], note: Note) -> tuple[float, float]:
    if kind in _SHAPED:
        mean, deviation = _number(entry, "mu", 0), _number(entry, "sigma", 1)
        if kind == "beta":
            a, b = _number(entry, "a", 1), _number(entry, "b", 1)
            if min(a, b) <= 0:
                raise ValueError("a and b must be above 0")
            mean, deviation = a / (a + b), math.sqrt(a * b / (a + b + 1)) / (a + b)
        note(f"{kind} becomes an even range, two standard deviations to each side of its mean")
        low, high = mean - 2 * deviation, mean + 2 * deviation
        low, high = (max(low, 0), min(high, 1)) if kind == "beta" else (low, high)
    else:
        low, high = _number(entry, "min"), _number(entry, "max")
    if kind == "log_uniform" and 0 < low < high <= 1:
        note(
            "log_uniform's bounds are exponents, and are converted as such. If they were meant as values, "
            f"write {{min: {low:g}, max: {high:g}, log: true}}"
        )
    if kind == "inv_log_uniform":
        low, high = -high, -low
    if kind in ("log_uniform", "inv_log_uniform", "log_normal"):
        return float(f"{math.exp(low):.6g}"), float(f"{math.exp(high):.6g}")
    return (float(f"{low:.6g}"), float(f"{high:.6g}")) if kind in _SHAPED else (low, high)


def _within(low: float, high: float, step: float | None, declared: Hyperparameter, note: Note) -> tuple[float, float]:
    wanted = low, high
    if declared.low is not None and low < declared.low:
        low = math.ceil(declared.low / step) * step if step else declared.low
    if declared.high is not None and high > declared.high:
        high = math.floor(declared.high / step) * step if step else declared.high
    if low > high:
        raise ValueError(f"{show(wanted[0])} to {show(wanted[1])} holds nothing that is {declared.allowed}")
    if (low, high) != wanted:
        note(f"{show(wanted[0])} to {show(wanted[1])} is narrowed, since {declared.name} is {declared.allowed}")
    return low, high


def _number(entry: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = as_number(entry.get(key, default))
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e100:
        raise ValueError(f"{key} is missing" if value is None else f"{key} is {value!r}, which is not a number")
    return value
