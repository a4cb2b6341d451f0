"""Puts a trial's values into the words of a `command`. The macros are those of W&B's sweeps."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpo.config.nesting import nested_config
from hpo.core.errors import suggest
from hpo.core.hyperparameter import Config

_PLACEHOLDER = re.compile(r"\$(\$?)\{([^{}]*)\}")
"""With two dollar signs, it stands for itself with one."""
_ENVIRONMENT = "envvar:"
_JSON, _JSON_FILE = "args_json", "args_json_file"


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list | dict) else str(value)


def _flag(name: str, value: Any) -> list[str]:
    return [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={_text(value)}"]


def _override(prefix: str) -> Callable[[str, Any], list[str]]:
    return lambda name, value: [f"{prefix}{name}={'null' if value is None else _text(value)}"]


_MACROS: dict[str, Callable[[str, Any], list[str]]] = {
    "args": lambda name, value: [f"--{name}={_text(value)}"],
    "args_no_boolean_flags": _flag,
    "args_no_hyphens": _override(""),
    "args_append_hydra": _override("+"),
    "args_override_hydra": _override("++"),
}
"""Each stands for the words that it gives to every parameter."""


def parameters_passed(command: Sequence[str], parameters: Sequence[str]) -> set[str]:
    """The parameters that reach the program. Raises a ValueError for a placeholder that means nothing."""
    passed: set[str] = set()
    for word in command:
        for name in _names_in(word):
            if name in _MACROS and word != f"${{{name}}}":
                raise ValueError(f"${{{name}}} stands for several arguments. Make it a word of its own.")
            if name in (*_MACROS, _JSON, _JSON_FILE):
                passed |= set(parameters)
            elif name in parameters:
                passed.add(name)
            elif not name.startswith(_ENVIRONMENT):
                raise ValueError(
                    f"${{{name}}} is not a parameter. {suggest(name, [*parameters, 'args', 'args_no_hyphens'])} For a "
                    f"variable of the environment, write ${{{_ENVIRONMENT}{name}}}, and for the text, $${{{name}}}."
                )
    return passed


def environment_used(command: Sequence[str]) -> list[str]:
    names = (name for word in command for name in _names_in(word))
    return [name.removeprefix(_ENVIRONMENT) for name in names if name.startswith(_ENVIRONMENT)]


def arguments_for(
    command: Sequence[str],
    config: Config,
    nested: Mapping[str, tuple[str, ...]],
    variables: Mapping[str, str],
    json_file: Path,
) -> list[str]:
    """The program and its arguments. A word that names a parameter which this trial lacks is left out."""
    values = {name: _text(value) for name, value in config.items()}
    values |= {_JSON: json.dumps(nested_config(config, nested)), _JSON_FILE: os.fspath(json_file)}
    values |= {f"{_ENVIRONMENT}{name}": value for name, value in variables.items()}
    arguments = []
    for word in command:
        names = list(_names_in(word))
        if _JSON_FILE in names:
            json_file.write_text(values[_JSON])
        if names and names[0] in _MACROS:
            arguments += [each for name, value in config.items() for each in _MACROS[names[0]](name, value)]
        elif all(name in values for name in names):
            arguments.append(_PLACEHOLDER.sub(lambda found: found[0][1:] if found[1] else values[found[2]], word))
    return arguments


def _names_in(word: str) -> Iterator[str]:
    return (name for escaped, name in _PLACEHOLDER.findall(word) if not escaped)
