"""The declaration of a hyperparameter: its type, default and limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpo.core.errors import suggest

Config = Mapping[str, Any]
"""Hyperparameter values by name. Each value is plain JSON."""

REQUIRED = object()
"""In place of a default: the sweep file must give this parameter."""
UNSET = object()
"""In place of a default: a trial that does not draw this parameter has no value for it in its config."""

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}


@dataclass(frozen=True)
class Hyperparameter:
    """One setting of a trial. `kind` is None where the user's own code leaves the type open."""

    name: str
    kind: type | None
    default: Any
    doc: str = ""
    low: float | None = None
    high: float | None = None
    choices: tuple[Any, ...] = ()
    optional: bool = False
    """Whether null is a value, whatever the default is."""
    range_kind: type | None = None
    """Where `kind` is None: the type of a range that gives no `type`. Without it, such a range is refused."""
    keyword: str | None = None
    """A word that may stand in place of a number, such as `auto`."""

    def parse(self, value: Any) -> Any:
        """Returns `value` in the declared type, or raises a ValueError that gives the rule."""
        if value is None and (self.optional or self.default is None):
            return None
        if self.keyword and str(value).strip().lower() == self.keyword:
            return self.keyword
        if self.choices:
            return self._parse_choice(value)
        if self.kind in (int, float):
            return self._parse_number(as_number(value))
        if self.kind is bool and isinstance(value, str):
            value = _TRUTHS.get(value.lower(), value)
        if self.kind is not None and not isinstance(value, self.kind):
            raise ValueError(f"{value!r} is not {self.allowed}.")
        return value

    @property
    def allowed(self) -> str:
        """The permitted values, in words."""
        if self.choices:
            return ", ".join(map(str, self.choices))
        kind = _KIND_NAMES[self.kind] if self.kind else "any value"
        if self.low is None:
            return kind
        limits = f"{kind} from {self.low:g}" + (" up" if self.high is None else f" to {self.high:g}")
        return f"{limits}, or {self.keyword}" if self.keyword else limits

    def _parse_choice(self, value: Any) -> Any:
        for choice in self.choices:
            if str(choice).lower() == str(value).lower().replace("-", "_") or choice == value:
                return choice
        raise ValueError(f"{value!r} is not an option. {suggest(value, map(str, self.choices))}")

    def _parse_number(self, value: Any) -> int | float:
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not abs(value) < 1e300
            or (self.kind is int and value != math.floor(value))
            or (self.low is not None and value < self.low)
            or (self.high is not None and value > self.high)
        ):
            raise ValueError(f"{value!r} is not {self.allowed}. {self.doc}".strip())
        return int(value) if self.kind is int else float(value)


Declarations = Mapping[str, Hyperparameter]


def declare(*hyperparameters: Hyperparameter) -> dict[str, Hyperparameter]:
    return {hyperparameter.name: hyperparameter for hyperparameter in hyperparameters}


def defaults_of(declarations: Declarations) -> dict[str, Any]:
    return {
        name: declared.default for name, declared in declarations.items() if declared.default not in (REQUIRED, UNSET)
    }


def as_number(value: Any) -> Any:
    """Reads text that spells a number: YAML 1.1 loaders, for one, leave `1e-4` as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
