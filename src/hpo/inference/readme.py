"""The README.md of an export: a model card for people (Mitchell et al., 2019)."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hpo.core.formatting import printable, show, show_score

README = "README.md"
FIRST_LINE = "<!-- hpo wrote this model card, and replaces it with each export. -->"


def render_readme(description: Mapping[str, Any], files: Collection[str]) -> str:
    """`description` is the content of model.json, and `files` are the names of the export's files."""
    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"text": _as_text, "show": show, "score": show_score}
    return templates.get_template(README).render(first_line=FIRST_LINE, model=description, files=files)


def _as_text(value: object) -> str:
    """Users' names are never read as Markdown or HTML. An underscore inside a word is no markup."""
    escaped = re.sub(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(str(value)))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")
