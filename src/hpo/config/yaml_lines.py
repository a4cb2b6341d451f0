"""Writes single lines of YAML, quoting and escaping so that a user's file or class name cannot break the syntax."""

import io
import sys
from typing import Any

from ruamel.yaml import YAML


def flow(value: Any) -> str:
    """A value in YAML's flow style, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, sys.maxsize
    if isinstance(value, str) and not value.isprintable():
        # Only the double-quoted style writes a line break as an escape sequence.
        yaml.default_style = '"'  # type: ignore[assignment]
    yaml.dump([value], text)  # Dumped inside a list, so that strings with commas or brackets are quoted.
    return text.getvalue().strip()[1:-1]


def shortest_form(value: Any) -> Any:
    """A list of one value as that value, for the keys that take either."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def comment(text: str) -> str:
    """A YAML comment, with line breaks and other unprintable characters escaped."""
    return "# " + "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def setting(key: str, value: Any, remark: str = "") -> str:
    """A `key: value` line with an optional trailing comment. Any indentation is passed as part of `key`."""
    return f"{key}: {flow(value)}" + (f"  {comment(remark)}" if remark else "")


def cases(key: str, entries: list[dict[str, Any]]) -> list[str]:
    """The lines of a parameter that has these cases."""
    if len(entries) == 1:
        return [setting(key, entries[0])]
    indent = " " * (len(key) - len(key.lstrip()))
    return [f"{key}:", f"{indent}  cases:", *(f"{indent}    - {flow(entry)}" for entry in entries)]
