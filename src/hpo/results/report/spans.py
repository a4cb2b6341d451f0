"""The range of numbers that a sweep file gave to one parameter of one trial."""

import math
from dataclasses import dataclass
from typing import Any

from hpo.domain.hyperparameter import Hyperparameter, as_number
from hpo.domain.trial import Trial
from hpo.spec.expressions import Expression


@dataclass(frozen=True)
class Span:
    low: float
    high: float
    log: bool

    def position(self, value: float) -> float:
        """From 0 at `low` to 1 at `high`."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def span_of(entry: Any, trial: Trial) -> Span | None:
    """`entry` is the parameter as it was written. None unless it is a range or a list of three or more numbers."""
    if isinstance(entry, dict) and "cases" in entry:
        return span_of(_case_for(entry["cases"], trial), trial)
    if isinstance(entry, dict) and "min" in entry:
        low, high = as_number(entry["min"]), as_number(entry["max"])
        return Span(low, high, Hyperparameter("", bool, False).parse(entry.get("log", False))) if low < high else None
    listed = entry.get("values") if isinstance(entry, dict) else entry
    values = [as_number(value) for value in listed] if isinstance(listed, list) else []
    if all(type(value) in (int, float) for value in values) and len(set(values)) > 2:
        return Span(min(values), max(values), log=0 < 8 * min(values) <= max(values))
    return None


def _case_for(cases: list[Any], trial: Trial) -> Any:
    known = {name: Hyperparameter(name, None, None) for name in trial.config}
    for case in cases:
        try:
            if not isinstance(case, dict) or "when" not in case or Expression(case["when"], known).holds(trial.config):
                return case
        except ValueError:  # It turns on something that the trial does not record, such as image_size.
            break
    return None
