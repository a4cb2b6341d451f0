"""A possible reading of a dataset, and the error that asks the user to choose among several."""

import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hpo.config.yaml_lines import flow, shortest_form
from hpo.core.errors import InputError

Keys = dict[str, Any]
"""Keys of the `data` section, with dots for nested ones: `{"columns.label": "dx"}`."""
_READINGS_SHOWN, _NAMES_SHOWN = 12, 4


@dataclass(frozen=True)
class Reading:
    description: str
    keys: Keys

    def as_options(self) -> str:
        def as_yaml(value: Any) -> str:
            # JSON is YAML too, and its double quotes can stand inside the shell's single ones.
            return json.dumps(value, ensure_ascii=False) if "'" in (text := flow(value)) else text

        assignments = (f"data.{key}={as_yaml(shortest_form(value))}" for key, value in self.keys.items() if value != [])
        return " ".join(f"--set {shlex.quote(assignment)}" for assignment in assignments)


class AmbiguousLayoutError(InputError):
    """The evidence does not settle how a dataset is to be read."""

    def __init__(self, question: str, readings: Sequence[Reading]) -> None:
        lines = [f"  {each.description}\n    {each.as_options()}" for each in readings[:_READINGS_SHOWN]]
        lines += [f"  and {len(readings) - _READINGS_SHOWN} more"] * (len(readings) > _READINGS_SHOWN)
        choice = "the --set of the right reading" if len(readings) > 1 else "this --set, if it is right"
        super().__init__("\n".join([f"{question} Run the command again with {choice}:", *lines]))


def some_of(names: Iterable[str]) -> str:
    """Such as `ash, elm, fir, oak, ...`."""
    first = [name if len(name) <= 30 else f"{name[:27]}..." for name in islice(sorted(names), _NAMES_SHOWN + 1)]
    return ", ".join([*first[:_NAMES_SHOWN], *["..."] * (len(first) > _NAMES_SHOWN)])
