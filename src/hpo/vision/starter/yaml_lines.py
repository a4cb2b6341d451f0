"""Lines of YAML in which the user's text stays text."""

import io
import sys
from typing import Any

from ruamel.yaml import YAML


def flow(value: Any) -> str:
    """A value on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, sys.maxsize
    if isinstance(value, str) and not value.isprintable():
        # The only style that spells a line break without making one.
        yaml.default_style = '"'  # type: ignore[assignment]
    yaml.dump([value], text)  # In a list, so that commas and brackets get their quotes.
    return text.getvalue().strip()[1:-1]


def comment(text: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def setting(key: str, value: Any, remark: str = "") -> str:
    """`key` brings its own indentation."""
    return f"{key}: {flow(value)}" + (f"  {comment(remark)}" if remark else "")
