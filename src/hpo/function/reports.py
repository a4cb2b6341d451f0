"""Turns what a function reports into the metrics of a result."""

import copy
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from hpo.core.metric import Metric

_LONGEST_VALUE = 1000
"""A value that is not a number is kept only if its JSON has at most this many characters."""
LONGEST_ERROR = 50_000
"""The characters that a trial keeps of its error."""


class BadMetricsError(Exception):
    """A report lacks one of the sweep's objectives, or has something else than a number for it."""


class ProgramError(Exception):
    """A command has failed. The message has the end of its log."""


class NotFiniteError(Exception):
    """An objective is NaN or infinite, so the trial has diverged."""


def flatten(reported: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values by name. As in Tune, `{"val": {"loss": 1}}` gives `val/loss`."""
    for key, value in reported.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def read_metrics(reported: Any, objectives: Sequence[Metric], function: str) -> dict[str, Any]:
    """The report as plain JSON. Values that have no short JSON form are left out, and NaN becomes None."""
    if not isinstance(reported, Mapping):
        raise BadMetricsError(
            f"{function} reported {_brief(reported)}. Report a dict, such as {{{objectives[0].name!r}: 0.5}}."
        )
    values = {name: unwrapped_value(value) for name, value in flatten(reported)}
    for name in (objective.name for objective in objectives):
        if name not in values:
            nearest = get_close_matches(name, values, n=1)
            raise BadMetricsError(
                f"{function} did not report the metric '{name}'. "
                f"It reported: {', '.join(list(values)[:20]) or 'nothing'}. "
                + (f"Did you mean '{nearest[0]}'? " if nearest else "")
                + "Change `metric` in the sweep file, or include it in every report."
            )
        if isinstance(values[name], bool) or not isinstance(values[name], int | float):
            raise BadMetricsError(
                f"{function} reported {_brief(values[name])} for the metric '{name}', which is not a number. "
                "Report one float for it."
            )
        if isinstance(values[name], int) and abs(values[name]) > sys.float_info.max:
            raise NotFiniteError(f"{name} was too large for a float")
        if not math.isfinite(values[name]):
            raise NotFiniteError(f"{name} was {values[name]}")
    metrics = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
    # Copied, since the function may go on changing a list that it has reported.
    return {name: copy.deepcopy(value) for name, value in metrics.items() if _is_short_json(value)}


def label_of(choice: Any) -> Any:
    """A parameter's value as a JSON scalar. A tuple, a class or any other object stands as its name or its text."""
    plain = unwrapped_value(choice)
    if plain is None or isinstance(plain, int | str) or (isinstance(plain, float) and math.isfinite(plain)):
        return plain
    return getattr(choice, "__name__", None) or re.sub(r" at 0x\w+", "", str(choice))[:_LONGEST_VALUE]


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values as plain JSON. One that has no short JSON form stands as the start of its text."""
    unwrapped = {str(name): unwrapped_value(value) for name, value in values.items()}
    return {name: json.loads(json.dumps(v)) if _is_short_json(v) else _brief(v) for name, v in unwrapped.items()}


def unwrapped_value(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's own."""
    if hasattr(value, "numpy") and not hasattr(value, "tolist"):  # TensorFlow's tensors
        value = value.numpy()
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        return value.item() if math.prod(value.shape) == 1 else value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _is_short_json(value: Any) -> bool:
    try:
        return len(json.dumps(value, allow_nan=False)) <= _LONGEST_VALUE
    except (TypeError, ValueError):
        return False


def _brief(value: Any) -> str:
    text = repr(value)
    return f"{text[:60]}{'...' * (len(text) > 60)} ({type(value).__name__})"
