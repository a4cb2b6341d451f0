"""YAML as plain data that remembers its lines, so that any later error can name them."""

import datetime
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from hpo.config.foreign_values import explain_foreign_value
from hpo.config.secrets import redact
from hpo.core.errors import InputError

Key = tuple[str | int, ...]
MAX_BYTES = 100_000
MAX_VALUES = 20_000
_MAX_DEPTH = 20


class LocatedError(InputError):
    """An error that already names its place."""


@dataclass
class Document:
    """A sweep file's content, with the file and line of each key."""

    data: dict[str, Any]
    origin: str
    folder: Path
    """The folder that relative paths in the file start from."""
    places: dict[Key, str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    """The assignments that `override` has applied."""

    def error(self, key: Key, message: str) -> LocatedError:
        known = (key[:length] for length in range(len(key), 0, -1) if key[:length] in self.places)
        place = self.places.get(next(known, ()), self.origin)
        return LocatedError(f"{place}: {'.'.join(map(str, key))}: {message}" if key else f"{place}: {message}")

    def is_overridden(self, key: Key) -> bool:
        """Whether `--set` gave exactly this key."""
        return self.places.get(key, "").startswith("--set ")

    def value_at(self, key: Key) -> Any:
        value: Any = self.data
        for step in key:
            value = value[step]
        return value

    @contextmanager
    def blame(self, *key: str | int) -> Iterator[None]:
        """Turns a ValueError raised in the block into an error that names the line of `key`."""
        try:
            yield
        except LocatedError:
            raise
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def override(self, assignment: str) -> None:
        """Applies `dotted.key=YAML`."""
        dotted, equals, text = assignment.partition("=")
        *parents, last = key = tuple(dotted.strip().split("."))
        place = f"--set {redact(assignment)}"
        if not equals or not all(key):
            raise InputError(f"{place}: write KEY=VALUE, such as budget.trials=40.")
        section = self.data
        for parent in parents:
            if section.get(parent) is None:
                section[parent] = {}
            if not isinstance(section := section[parent], dict):
                raise InputError(f"{place}: '{parent}' has no keys to set. Set the whole of it.")
        section[last] = _parse(text, place)[0]
        if key == ("data", "leave_out") and isinstance(section[last], str):
            # With `hpo run photos/`, the user does not know the sweep file's folder, from which other paths start.
            section[last] = str(Path(section[last]).expanduser().absolute())
        self.overrides.append(assignment)
        self.places = {known: at for known, at in self.places.items() if known[: len(key)] != key} | {key: place}


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name a sweep file.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a sweep file.")
    data, places = _parse(content, str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}:1: a sweep file is a YAML mapping with `parameters`, and `data` or `train`.")
    return Document(data, str(path), path.absolute().parent, places)


def document_of(settings: Mapping[str, Any]) -> Document:
    return Document(_plain(settings, (), "sweep"), "sweep", Path.cwd())


def _parse(content: str | bytes, origin: str) -> tuple[Any, dict[Key, str]]:
    places: dict[Key, str] = {}
    composer = YAML(typ="safe", pure=True)
    composer.max_depth = _MAX_DEPTH + 1  # It counts the root.
    try:
        with warnings.catch_warnings(action="ignore"):
            # The tree is measured while its aliases are still references, before anything expands them.
            _locate(composer.compose(content), (), origin, places)
            return _plain(YAML(typ="safe", pure=True).load(content), (), origin), places
    except InputError:
        raise
    except MaxDepthExceededError:
        raise InputError(f"{origin} nests deeper than {_MAX_DEPTH} levels, which is the limit.") from None
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        advice = _advice(str(error.problem), os.fsencode(content))
        raise InputError(f"{origin}:{line}: this is not valid YAML: {error.problem}. {advice}") from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise InputError(f"{origin} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None


def _advice(problem: str, content: bytes) -> str:
    if "'\\t'" in problem:
        return "Indent with spaces."
    if "'`'" in problem:
        return "Remove the ``` lines around it."
    before, no_break_space, _ = content.partition("\xa0".encode())
    if no_break_space:
        line = len((before + no_break_space).splitlines())
        return f"Line {line} has a no-break space, as text from a web page often does. Type a plain one in its place."
    return "Check the indentation, quotes and brackets."


def _locate(node: Node | None, key: Key, origin: str, places: dict[Key, str]) -> None:
    if len(key) > _MAX_DEPTH or len(places) > MAX_VALUES:
        raise InputError(
            f"{origin} expands to more than {MAX_VALUES:,} values or {_MAX_DEPTH} levels, which is the limit. "
            "Look for aliases (*name) that repeat each other."
        )
    children: list[tuple[str | int, Node, Node]] = []
    if isinstance(node, MappingNode):
        for name, value in node.value:
            if not isinstance(name.value, str):
                raise InputError(f"{origin}:{name.start_mark.line + 1}: a key must be a plain word.")
            children.append((name.value, name, value))
    elif isinstance(node, SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for step, marked, child in children:
        inner, place = (*key, step), f"{origin}:{marked.start_mark.line + 1}"
        if inner in places:
            dotted = ".".join(map(str, inner))
            raise InputError(f"{place}: {dotted}: duplicate key, first given at {places[inner]}. Remove one.")
        places[inner] = place
        _locate(child, inner, origin, places)


def _plain(value: Any, key: Key, origin: str) -> Any:
    """A copy in JSON's types. Dates go back to being text, a function becomes `file.py:name`, and a path its text.

    Any other object is refused, with its `key` in the document that `origin` names.
    """

    def refusal(message: str) -> LocatedError:
        return Document({}, origin, Path()).error(key, message)

    if hasattr(value, "tolist") and not inspect.isclass(value):  # NumPy's arrays and numbers
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        if list(value) == ["grid_search"]:  # What tune.grid_search returns.
            raise refusal(
                f"tune.grid_search has no meaning here. Write the list itself, {value['grid_search']!r}, and add "
                '"search": {"sampler": "grid"}.'
            )
        return {str(name): _plain(item, (*key, str(name)), origin) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, (*key, index), origin) for index, item in enumerate(value)]
    if inspect.isfunction(value) and value.__qualname__.isidentifier():  # Defined at the top level of its file.
        return f"{Path(inspect.getfile(inspect.unwrap(value))).absolute()}:{value.__name__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return str(value)
    raise refusal(explain_foreign_value(value))
