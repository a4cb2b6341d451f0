"""Converts the `parameters` section of a Weights & Biases sweep to hpo's parameters.

`convert_parameters` matches each W&B parameter to one of hpo's, and `to_range` turns a W&B distribution into a uniform
or log-uniform range. Whatever is changed or left out is recorded in `Converted.notes`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpo.config.datasets import DATASETS
from hpo.config.yaml_lines import flow
from hpo.core.errors import suggest
from hpo.core.formatting import show
from hpo.core.hyperparameter import Hyperparameter, as_number, declare
from hpo.models.architectures import FAMILIES, MODELS, TIMM_PREFIX, declarations_of, published_model
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.vision.starter.aliases import DATA_KEYS, is_exact, parameter_name, value_of

_UNIFORM = ("uniform", "log_uniform", "log_uniform_values")
_NON_UNIFORM = ("normal", "log_normal", "beta")
_DISTRIBUTIONS = (
    *_UNIFORM,
    *_NON_UNIFORM,
    *(f"q_{kind}" for kind in (*_UNIFORM, *_NON_UNIFORM)),
    *("int_uniform", "inv_log_uniform", "inv_log_uniform_values"),
)
RANGE_KEYS = ("min", "max", "q", "mu", "sigma", "a", "b")
_LISTED_KEYS = ("value", "values", "distribution")
_KEYS = (*_LISTED_KEYS, *RANGE_KEYS, "probabilities")
_SETS_THE_SAME = {"mlp_dim": "mlp_ratio"}
_DATA = declare(
    Hyperparameter("dataset", str, "", choices=DATASETS), Hyperparameter("image_size", int, 0, low=4, high=2048)
)

Note = Callable[[str], None]
"""Records a remark for the comment at the top of the converted file."""


def to_range(entry: Mapping[str, Any], declared: Hyperparameter, note: Note) -> dict[str, Any]:
    """Converts a W&B distribution to an hpo range: `min`, `max`, and where needed `log` and `q`.

    Raises a ValueError with the reason if `entry` gives no valid range for the hyperparameter `declared`.
    """
    if declared.kind not in (int, float):
        raise ValueError(f"a range needs numbers, and {declared.name} takes {declared.allowed}")
    whole = all(type(entry.get(bound)) is int for bound in ("min", "max"))
    kind = str(entry.get("distribution", "int_uniform" if whole else "uniform")).strip().lower()
    if kind not in _DISTRIBUTIONS:
        raise ValueError(f"W&B has no distribution '{kind}'. {suggest(kind, _DISTRIBUTIONS)}")
    try:
        low, high = _bounds(kind.removeprefix("q_"), entry, note)
    except OverflowError:
        raise ValueError(f"{kind} takes exponents, and these are too large. Did you mean log_uniform_values?") from None
    log = "log" in kind
    if low > high:
        raise ValueError("min is above max")
    if log and low <= 0:
        raise ValueError("a log range starts above 0")

    step = _number(entry, "q", 1) if kind.startswith("q_") else None
    if step is None and "q" in entry:
        note(f"q is left out, since only the q_ distributions use it and this is {kind}")
    if step is None and (kind == "int_uniform" or declared.kind is int):
        low, high, step = math.ceil(low), math.floor(high), 1
    if step is not None:
        if step <= 0 or (declared.kind is int and step % 1):
            raise ValueError(f"q is {show(step)}, which is no step for {declared.name}")
        # W&B rounds to multiples of q, whereas hpo counts steps from min, so min must be such a multiple.
        lowest_multiple = 1 if log else -math.inf  # A log range cannot start at 0.
        low = max(round(low / step), lowest_multiple) * step
        high = round(high / step) * step
    low, high = _clamp_to_allowed(low, high, step, declared, note)

    def tidy(number: float) -> float:
        return int(number) if number == int(number) else float(f"{number:.10g}")

    converted: dict[str, Any] = {"min": tidy(low), "max": tidy(high)}
    if log:
        converted["log"] = True
    if step and not (step == 1 and declared.kind is int):
        converted["q"] = tidy(step)
    return converted


def _bounds(kind: str, entry: Mapping[str, Any], note: Note) -> tuple[float, float]:
    """A distribution's (low, high) as parameter values, even where W&B gives exponents or a mean and deviation."""
    if kind in _NON_UNIFORM:
        mean, deviation = _number(entry, "mu", 0), _number(entry, "sigma", 1)
        if kind == "beta":
            a, b = _number(entry, "a", 1), _number(entry, "b", 1)
            if min(a, b) <= 0:
                raise ValueError("a and b must be above 0")
            mean, deviation = a / (a + b), math.sqrt(a * b / (a + b + 1)) / (a + b)
        note(f"{kind} becomes an even range, two standard deviations to each side of its mean")
        low, high = mean - 2 * deviation, mean + 2 * deviation
        low, high = (max(low, 0), min(high, 1)) if kind == "beta" else (low, high)
    else:
        low, high = _number(entry, "min"), _number(entry, "max")
    if kind == "log_uniform" and 0 < low < high <= 1:
        note(
            "log_uniform's bounds are exponents, and are converted as such. If they were meant as values, "
            f"write {{min: {low:g}, max: {high:g}, log: true}}"
        )
    if kind == "inv_log_uniform":
        low, high = -high, -low
    if kind in ("log_uniform", "inv_log_uniform", "log_normal"):
        return float(f"{math.exp(low):.6g}"), float(f"{math.exp(high):.6g}")
    return (float(f"{low:.6g}"), float(f"{high:.6g}")) if kind in _NON_UNIFORM else (low, high)


def _clamp_to_allowed(
    low: float, high: float, step: float | None, declared: Hyperparameter, note: Note
) -> tuple[float, float]:
    """Narrows a range to the values that the hyperparameter allows, keeping its ends on multiples of `step`."""
    wanted = low, high
    if declared.low is not None and low < declared.low:
        low = math.ceil(declared.low / step) * step if step else declared.low
    if declared.high is not None and high > declared.high:
        high = math.floor(declared.high / step) * step if step else declared.high
    if low > high:
        raise ValueError(f"{show(wanted[0])} to {show(wanted[1])} holds nothing that is {declared.allowed}")
    if (low, high) != wanted:
        note(f"{show(wanted[0])} to {show(wanted[1])} is narrowed, since {declared.name} is {declared.allowed}")
    return low, high


def _number(entry: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = as_number(entry.get(key, default))
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e100:
        raise ValueError(f"{key} is missing" if value is None else f"{key} is {value!r}, which is not a number")
    return value


@dataclass
class Converted:
    """The result of a conversion so far: parameters, `data` settings, and notes on what did not carry over."""

    parameters: dict[str, Any] = field(default_factory=dict)
    """A list of values or a range for each parameter, by hpo's name."""
    origins: dict[str, str] = field(default_factory=dict)
    """Each parameter's dotted name in the W&B file, by hpo's name."""
    data: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stand_in: str | None = None
    """The model that is searched because the file names none that can be used."""

    def leave_out(self, path: str, entry: Any, reason: str) -> None:
        """Notes that the W&B entry at the dotted `path` is dropped, and why."""
        self.notes.append(f"{path}: {flow(entry)} is left out: {reason}{'' if reason[-1] in '.?' else '.'}")

    def add(self, name: str, entry: Mapping[str, Any], declared: Hyperparameter) -> None:
        """Converts a W&B entry to the parameter or `data` setting `name`, or notes why that is impossible."""
        path = self.origins[name]
        is_listed = "value" in entry or "values" in entry
        used = _LISTED_KEYS if is_listed else ("distribution", *RANGE_KEYS)
        try:
            if is_listed:
                converted: Any = self._values(name, _listed(entry), declared)
            else:
                converted = to_range(entry, declared, lambda text: self.notes.append(f"{path}: {text}."))
        except ValueError as error:
            self.leave_out(path, entry, str(error))
            return
        for key in (key for key in entry if key not in used):
            self.leave_out(f"{path}.{key}", entry[key], "it has no counterpart")
        if name not in DATA_KEYS:
            if converted:
                self.parameters[name] = converted
        elif is_listed and converted:
            self.data[name], *others = converted
            if others:
                self.leave_out(path, others, "all trials share their data, so the first value is used")
        elif converted:
            self.leave_out(path, entry, "all trials share their data")

    def _values(self, name: str, values: list[Any], declared: Hyperparameter) -> list[Any]:
        kept = []
        for value in values:
            try:
                parsed = declared.parse(value_of(name, value))
                if name == "model" and parsed not in MODELS and not parsed.startswith(TIMM_PREFIX):
                    raise ValueError("it is neither built in nor in timm. Name a builder, such as nets.py:build")
            except ValueError as error:
                self.leave_out(self.origins[name], value, str(error))
            else:
                if parsed not in kept:
                    kept.append(parsed)
        return kept


def convert_parameters(section: Mapping[str, Any]) -> Converted:
    """Converts a W&B `parameters` section. Entries that cannot be converted become notes, not errors."""
    result = Converted()
    entries: dict[str, dict[str, Any]] = {}
    rivals: dict[str, list[tuple[str, str, dict[str, Any]]]] = defaultdict(list)
    for path, entry in _flatten(section, ""):
        name = parameter_name(path)
        if name == "layers" and not any(isinstance(value, list) for value in _listed(entry)):
            name = "depth"
        if name is None:
            result.leave_out(path, entry, "it has no counterpart")
        else:
            rivals[_SETS_THE_SAME.get(name, name)].append((name, path, entry))
    for each in rivals.values():
        (name, path, entry), *others = sorted(each, key=lambda rival: _precedence(*rival), reverse=True)
        entries[name], result.origins[name] = entry, path
        for _, other_path, other_entry in others:
            result.leave_out(other_path, other_entry, f"{path} already sets this")

    # The model and the optimizer decide which other parameters there are.
    for name in ("model", "optimizer"):
        if name in entries:
            result.add(name, entries.pop(name), TRAINING[name])
    models = _choose_models(result, entries)
    optimizers = result.parameters.get("optimizer", [TRAINING["optimizer"].default])
    owners = [_DATA, TRAINING, *(OPTIMIZERS[name] for name in optimizers), *map(declarations_of, models)]
    for name, entry in entries.items():
        if declared := next((owner[name] for owner in owners if name in owner), None):
            result.add(name, entry, declared)
        else:
            result.leave_out(result.origins[name], entry, f"it is no setting of {', '.join([*models, *optimizers])}")
    return result


def _precedence(name: str, path: str, entry: Mapping[str, Any]) -> tuple[bool, bool, bool]:
    """Of several entries for one parameter, a usable one wins, then one that is searched, then the exact name."""
    is_usable = True
    if name in TRAINING:
        trial = Converted(origins={name: path})
        trial.add(name, entry, TRAINING[name])
        is_usable = bool(trial.parameters or trial.data)
    return is_usable, len(_listed(entry)) != 1, is_exact(path, name)


def _choose_models(result: Converted, entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Sets and returns the models to search, using timm's versions if `pretrained` is asked for.

    If the W&B sweep names no usable model, the choice is resnet18 for a pretrained sweep, and otherwise the family
    that has the most of the sweep's parameters.
    """
    models: list[str] = result.parameters.pop("model", [])
    pretrained = any(str(value).lower() in ("true", "yes") for value in _listed(entries.get("pretrained", {})))
    if not models:
        models = [
            "resnet18" if pretrained else max(FAMILIES, key=lambda family: len(FAMILIES[family].keys() & entries))
        ]
        result.origins.pop("model", None)
        result.stand_in = models[0]
        result.notes.append(f"model: none is named that can be used, so {models[0]} stands in.")
    if pretrained:
        models = [published_model(model) or model for model in models]
    result.parameters = {"model": models, **result.parameters}
    return models


def _flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields (dotted name, entry) for each parameter, however nested. A bare value or list becomes an entry."""
    for name, entry in section.items():
        path = f"{prefix}{name}"
        if not isinstance(entry, dict):
            yield path, {"values" if isinstance(entry, list) else "value": entry}
            continue
        lowered = {key.strip().lower(): value for key, value in entry.items()}
        if isinstance(lowered.get("parameters"), dict):
            yield from _flatten(lowered.pop("parameters"), f"{path}.")
            yield from _flatten(lowered, f"{path}.")
        elif isinstance(lowered.get("value"), dict):
            yield from _flatten(lowered["value"], f"{path}.")
        elif lowered.keys() & _KEYS or not entry:
            yield path, lowered
        else:
            yield from _flatten(entry, f"{path}.")


def _listed(entry: Mapping[str, Any]) -> list[Any]:
    """The values that an entry gives under `values` or `value`. A distribution gives none."""
    if "values" in entry:
        values = entry["values"]
        return values if isinstance(values, list) and values else [values]
    return [entry["value"]] if "value" in entry else []
