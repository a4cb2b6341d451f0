"""A function's nested parameters. The search knows each by a dotted name, such as `optim.lr`."""

from collections.abc import Iterator, Mapping
from typing import Any

from hpo.config.document import Document, Key
from hpo.config.tune_spaces import FORM_KEYS
from hpo.core.hyperparameter import Config

_MISTAKEN_KEYS = frozenset(("low", "high", "lower", "upper", "minimum", "maximum", "choices", "distribution", "when"))
"""A mapping with one of these is a parameter that is written wrongly, as in another tool's words, and is refused."""


def flatten_parameters(document: Document) -> None:
    """Gives the document's nested parameters their dotted names, in `points_to_evaluate` too."""
    written = document.data.get("parameters")
    if not isinstance(written, dict):
        return
    flat: dict[str, Any] = {}
    for path, entry in _leaves(written, ()):
        name, key = ".".join(path), ("parameters", *path)
        if name in flat and not document.is_overridden(key):
            raise document.error(key, f"This is given twice, in its group and as {name}. Remove one.")
        if len(path) > 1 and name not in flat:
            document.nested[name] = path
        flat[name] = {"value": {}} if entry == {} and len(path) > 1 else entry
    groups = {path[0] for path in document.nested.values()}
    document.nested |= {
        n: tuple(n.split(".")) for n in flat if "." in n and n.partition(".")[0] in groups and n not in document.nested
    }
    document.data["parameters"] = flat
    names: dict[Key, str] = {("parameters", *path): name for name, path in document.nested.items()}
    for known, place in list(document.places.items()):  # So that an error about a dotted name still has its line.
        for end in range(3, len(known) + 1):
            if known[:end] in names:
                document.places["parameters", names[known[:end]], *known[end:]] = place
    search = document.data.get("search")
    if names and isinstance(search, dict) and isinstance(points := search.get("points_to_evaluate"), list):
        search["points_to_evaluate"] = [flat_values(p, flat) if isinstance(p, dict) else p for p in points]


def _leaves(group: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, entry in group.items():
        if isinstance(entry, dict) and entry and (FORM_KEYS | _MISTAKEN_KEYS).isdisjoint(entry):
            yield from _leaves(entry, (*path, name))
        else:
            yield (*path, name), entry


def flat_values(values: Config, names: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """Values that may be nested, under the dotted `names` of the parameters."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_group = isinstance(value, dict) and f"{prefix}{name}" not in names
        flat |= flat_values(value, names, f"{prefix}{name}.") if is_group else {f"{prefix}{name}": value}
    return flat


def nested_config(config: Config, nested: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """The config in the shape in which its parameters were written. `nested` is the document's."""
    shaped: dict[str, Any] = {}
    for name, value in config.items():
        *groups, last = nested.get(name, (name,))
        inner = shaped
        for group in groups:
            inner = inner.setdefault(group, {})
        inner[last] = value
    return DottedConfig(shaped) if any("." in name for name in shaped) else shaped


class DottedConfig(dict[str, Any]):
    """A config with a key such as `optim.lr`, which can also be read as `config["optim"]["lr"]`."""

    def __missing__(self, group: str) -> "DottedConfig":
        inside = {name.removeprefix(f"{group}."): value for name, value in self.items() if name.startswith(f"{group}.")}
        if not inside:
            raise KeyError(group)
        return DottedConfig(inside)

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default
