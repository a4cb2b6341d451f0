"""Reads one entry of `parameters`: a constant, a list, a range, or cases of those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpo.config.document import Document, Key
from hpo.config.domains import Choice, Domain, Range
from hpo.config.expressions import Expression
from hpo.config.tune_spaces import GRID
from hpo.core.errors import suggest
from hpo.core.formatting import show
from hpo.core.hyperparameter import Declarations, Hyperparameter

NO_START = object()
_MOST_STEPS = 1e15
_RANGE_KEYS = ("min", "max", "log", "q", "type")
_CASE_KEYS = ("value", "values", GRID, *_RANGE_KEYS, "when", "start")


@dataclass(frozen=True)
class Case:
    """One form of a parameter: the values that it takes in the trials for which `when` holds."""

    domain: Domain
    when: Expression | None
    start: Any
    """The value for the sweep's first trial, or NO_START."""
    key: Key
    """The case's place in the sweep file, which also tells the cases of one parameter apart."""


@dataclass(frozen=True)
class Parameter:
    name: str
    cases: tuple[Case, ...]

    @property
    def varies(self) -> bool:
        return len(self.cases) > 1 or self.cases[0].domain.size > 1

    @property
    def needs(self) -> set[str]:
        """The names that this parameter's conditions use."""
        return {name for case in self.cases if case.when for name in case.when.names}

    def __str__(self) -> str:
        return "; ".join(f"{case.domain}{f' when {case.when.text}' if case.when else ''}" for case in self.cases)


@dataclass(frozen=True)
class ParameterReader:
    """Reads one parameter's entry, and checks its values against the parameter's declarations."""

    document: Document
    declared: Sequence[Hyperparameter]
    """One for each model or optimizer that has the parameter. A value must suit them all."""
    known: Declarations | None
    """The names that conditions may use. None leaves conditions unread."""

    def read(self, name: str, entry: Any) -> Parameter:
        key: Key = ("parameters", name)
        if not (isinstance(entry, dict) and "cases" in entry):
            return Parameter(name, (self._case(key, entry),))
        self._only(key, entry, ("cases", "start"))
        if not isinstance(entry["cases"], list) or not entry["cases"]:
            raise self.document.error((*key, "cases"), "List one or more cases, each with its values and a `when`.")
        cases = [self._case((*key, "cases", index), case) for index, case in enumerate(entry["cases"])]
        for case, written in zip(cases[:-1], entry["cases"], strict=False):
            if not (isinstance(written, dict) and "when" in written):
                raise self.document.error(case.key, "This case always applies, and hides the later ones. Add a `when`.")
        if "start" in entry:
            start = self._start(key, entry["start"], [case.domain for case in cases])
            cases = [replace(c, start=start) if c.start is NO_START and start in c.domain else c for c in cases]
        return Parameter(name, tuple(cases))

    def _case(self, key: Key, entry: Any) -> Case:
        if not isinstance(entry, dict):
            is_one_list = self.declared[0].kind is list and not (entry and _all_lists(entry))
            values = entry if isinstance(entry, list) and not is_one_list else [entry]
            return Case(self._choice(key, values), None, NO_START, key)

        self._only(key, entry, _CASE_KEYS)
        forms = [form for form in ("value", "values", GRID) if form in entry]
        if len(forms) + any(name in entry for name in _RANGE_KEYS) != 1:
            raise self.document.error(key, "Give exactly one of `value`, `values`, or `min` with `max`.")
        domain: Domain
        if forms:
            domain = self._choice((*key, *forms), [entry["value"]] if "value" in entry else entry[forms[0]])
        else:
            domain = self._range(key, entry)
        with self.document.blame(*key, "when"):
            when = Expression(entry["when"], self.known) if "when" in entry and self.known else None
        return Case(domain, when, self._start(key, entry["start"], [domain]) if "start" in entry else NO_START, key)

    def _choice(self, key: Key, values: Any) -> Choice:
        if not isinstance(values, list) or not values:
            raise self.document.error(key, "List at least one value, such as [64, 128].")
        parsed = (self._value(key, value) for value in values)
        return Choice(tuple({repr(value): value for value in parsed}.values()))

    def _range(self, key: Key, entry: dict[str, Any]) -> Domain:
        error = self.document.error
        for bound in ("min", "max"):
            if entry.get(bound) is None:
                raise error(key, f"A range needs both `min` and `max`. Add `{bound}`.")
        kind = self._range_kind(key, entry.get("type"))
        number = Hyperparameter("", kind, 0)
        low, high = (self._value((*key, b), self._value((*key, b), entry[b]), number) for b in ("min", "max"))
        log = self._value((*key, "log"), entry.get("log", False), Hyperparameter("", bool, False))
        step = self._value((*key, "q"), entry["q"], number) if "q" in entry else (1 if kind is int else None)
        if low > high:
            raise error(key, f"min ({show(low)}) is above max ({show(high)}). Swap them.")
        if log and low <= 0:
            example = "1" if kind is int else "1e-6"
            raise error(
                (*key, "min"), f"A log range starts above 0, not at {show(low)}. Try {example}, or remove `log`."
            )
        if step is not None and step <= 0:
            raise error((*key, "q"), f"The step is {show(step)}. Make it larger than 0, or remove `q`.")
        if step is not None and (high - low) / step >= _MOST_STEPS:
            remedy = "Lower `max`, or raise `q`." if "q" in entry else "Lower `max`."
            raise error((*key, "max"), f"From {low:g} to {high:g} is over {_MOST_STEPS:g} steps of {step:g}. {remedy}")
        return Choice((low,)) if low == high else Range(low, high, log, step, integer=kind is int)

    def _range_kind(self, key: Key, written: Any) -> type:
        declared = self.declared[0]
        if declared.choices or declared.kind not in (int, float, None):
            raise self.document.error(key, f"A range needs numbers, and this takes {declared.allowed}. List values.")
        if written is None and (implied := declared.kind or declared.range_kind):
            return implied
        if written not in ("int", "float"):
            raise self.document.error(key, "Add `type: int` or `type: float`, or annotate the builder's argument.")
        if written == "float" and declared.kind is int:
            raise self.document.error((*key, "type"), "This parameter is a whole number. Remove `type`.")
        return int if written == "int" else float

    def _start(self, key: Key, written: Any, domains: list[Domain]) -> Any:
        start = self._value((*key, "start"), written)
        if not any(start in domain for domain in domains):
            permitted = " or ".join(map(str, domains))
            raise self.document.error((*key, "start"), f"{show(start)} is outside {permitted}. Pick a value inside.")
        return start

    def _value(self, key: Key, value: Any, *instead: Hyperparameter) -> Any:
        with self.document.blame(*key):
            for declared in instead or self.declared:
                value = declared.parse(value)
        return value

    def _only(self, key: Key, entry: dict[str, Any], permitted: Sequence[str]) -> None:
        for name in entry:
            if name == "distribution":
                raise self.document.error(
                    (*key, name), "Write `log: true` for a log scale. `hpo init` converts W&B files."
                )
            if name not in permitted:
                raise self.document.error((*key, name), f"unknown key. {suggest(name, permitted)}")


def _all_lists(entry: Any) -> bool:
    return isinstance(entry, list) and all(isinstance(item, list) for item in entry)
