"""YAML as plain data that remembers its lines, so that any later error can name them."""

import datetime
import inspect
import os
import shlex
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from hpo.config.secrets import redact
from hpo.config.tune_spaces import FORM_KEYS, entry_of, is_distribution, is_tune_space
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
    parameters_from: str | None = None
    """The `file.py:name` that stood in place of `parameters`."""
    nested: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Where each parameter that was written inside a group belongs in a function's config, by its dotted name."""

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
        if key in (("data", "leave_out"), ("data", "relabel")) and isinstance(section[last], str):
            # With `hpo run photos/`, the user does not know the sweep file's folder, from which other paths start.
            section[last] = str(Path(section[last]).expanduser().absolute())
        self.overrides.append(assignment)
        self.places = {known: at for known, at in self.places.items() if known[: len(key)] != key} | {key: place}


def read_document(path: Path) -> Document:
    if path.suffix == ".py":
        raise InputError(f"{path} is a script, and not a sweep file. Run it with: hpo run {shlex.quote(str(path))}")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name a sweep file.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a sweep file.")
    data, places = _parse(content, str(path))
    if not isinstance(data, dict):
        raise InputError(
            f"{path}:1: a sweep file is a YAML mapping with `parameters`, and `data`, `train` or `command`."
        )
    return Document(data, str(path), path.absolute().parent, places)


def document_of(settings: Mapping[str, Any]) -> Document:
    """A dict as a sweep file. Its `parameters` may hold Tune's and Optuna's distributions."""
    document, is_own_code = Document({}, "sweep", Path.cwd()), bool(settings.get("train") or settings.get("command"))
    for name, value in settings.items():
        if name == "parameters" and isinstance(value, Mapping):
            document.data[name] = plain_parameters(value, "sweep", for_a_function=is_own_code)
        else:
            document.data[str(name)] = _plain(value, (str(name),), "sweep")
    return document


def plain_parameters(space: Mapping[str, Any], origin: str, *, for_a_function: bool) -> dict[str, Any]:
    """A search space from Python, as a sweep file's `parameters`.

    In a Tune script's space, a list is a constant, and a function would reach the trial as itself, which it cannot.
    """
    is_tunes = for_a_function and is_tune_space(space)

    def convert(value: Any, key: Key) -> Any:
        if is_distribution(value):
            with Document({}, origin, Path()).blame(*key):
                return _plain(entry_of(value), key, origin, takes_functions=not is_tunes)
        if isinstance(value, Mapping) and value and FORM_KEYS.isdisjoint(value):
            if is_tunes and not all(isinstance(name, str) for name in value):
                raise Document({}, origin, Path()).error(
                    key, "Its keys must be text. Build this dict in the trainable."
                )
            return {str(name): convert(each, (*key, str(name))) for name, each in value.items()}
        plain = _plain(value, key, origin, takes_functions=not is_tunes)
        return {"value": plain} if is_tunes and (isinstance(plain, list) or plain == {}) else plain

    return {str(name): convert(value, ("parameters", str(name))) for name, value in space.items()}


def parse_values(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads `NAME=YAML`, as typed on a command line."""
    values = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (equals and name) or name in values:
            raise InputError(f"{assignment}: write NAME=VALUE, such as lr=0.001, and give each name once.")
        values[name] = _parse(text, assignment)[0]
    return values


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


def _plain(value: Any, key: Key, origin: str, *, takes_functions: bool = True) -> Any:
    """A copy in JSON's types. Dates go back to being text, a function becomes `file.py:name`, and a path its text.

    Any other object is refused, with its `key` in the document that `origin` names.
    """

    def refusal(message: str) -> LocatedError:
        return Document({}, origin, Path()).error(key, message)

    if hasattr(value, "tolist") and not inspect.isclass(value):  # NumPy's arrays and numbers
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if is_distribution(value):
        raise refusal("A distribution must be a parameter of its own. Give it a name, and `when` if it is conditional.")
    inner = partial(_plain, origin=origin, takes_functions=takes_functions)
    if isinstance(value, Mapping):
        return {str(name): inner(item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [inner(item, (*key, index)) for index, item in enumerate(value)]
    is_code = inspect.isfunction(value) or (inspect.isclass(value) and key == ("train",))
    if takes_functions and is_code and value.__qualname__.isidentifier():  # From a file's top level.
        return f"{Path(inspect.getfile(inspect.unwrap(value))).absolute()}:{value.__name__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return str(value)
    if callable(value):
        own = "a function that is defined at the top level of a file, or " * takes_functions
        raise refusal(f"{value!r} has no meaning in a sweep file. Give {own}a name as text that your code looks up.")
    raise refusal(
        f"An object of type {type(value).__name__} has no meaning in a sweep file. Give a number, text, a boolean, "
        'None, a list of choices, or a range such as {"min": 0, "max": 1}.'
    )
