"""The `parameters` of a W&B sweep, under the names and within the limits that they have here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpo.data.source import DATASETS
from hpo.domain.architectures import FAMILIES, MODELS, TIMM_PREFIX, declarations_of
from hpo.domain.hyperparameter import Hyperparameter, declare
from hpo.domain.recipe import OPTIMIZERS, TRAINING
from hpo.starter.distributions import RANGE_KEYS, to_range
from hpo.starter.spellings import DATA_KEYS, parameter_name, published_model, value_of
from hpo.starter.writing import flow

_LISTED_KEYS = ("value", "values", "distribution")
_KEYS = (*_LISTED_KEYS, *RANGE_KEYS, "probabilities")
_RIVALS = {"mlp_dim": "mlp_ratio", "mlp_ratio": "mlp_dim"}
_DATA = declare(
    Hyperparameter("dataset", str, "", choices=DATASETS), Hyperparameter("image_size", int, 0, low=4, high=2048)
)


@dataclass
class Converted:
    parameters: dict[str, Any] = field(default_factory=dict)
    """Each is a list of values, or a range."""
    origins: dict[str, str] = field(default_factory=dict)
    """The dotted name that each had in the W&B file."""
    data: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def leave_out(self, path: str, entry: Any, reason: str) -> None:
        self.notes.append(f"{path}: {flow(entry)} is left out: {reason}{'' if reason[-1] in '.?' else '.'}")

    def take(self, name: str, entry: Mapping[str, Any], declared: Hyperparameter) -> None:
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
            self.parameters |= {name: converted} if converted else {}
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
                    raise ValueError("it is not built in. Name it as timm/NAME, or as a builder such as nets.py:build")
            except ValueError as error:
                self.leave_out(self.origins[name], value, str(error))
            else:
                kept += [parsed] * (parsed not in kept)
        return kept


def convert_parameters(section: Mapping[str, Any]) -> Converted:
    result = Converted()
    entries: dict[str, dict[str, Any]] = {}
    for path, entry in _flatten(section, ""):
        name = parameter_name(path)
        if name == "layers" and not any(isinstance(value, list) for value in _listed(entry)):
            name = "depth"
        if name is None:
            result.leave_out(path, entry, "it has no counterpart")
        elif rival := result.origins.get(name) or result.origins.get(_RIVALS.get(name, "")):
            result.leave_out(path, entry, f"{rival} already sets this")
        else:
            entries[name], result.origins[name] = entry, path

    # The model and the optimizer decide which other parameters there are.
    for name in ("model", "optimizer"):
        if name in entries:
            result.take(name, entries.pop(name), TRAINING[name])
    models = _settle_models(result, entries)
    optimizers = result.parameters.get("optimizer", [TRAINING["optimizer"].default])
    owners = [_DATA, TRAINING, *(OPTIMIZERS[name] for name in optimizers), *map(declarations_of, models)]
    for name, entry in entries.items():
        if declared := next((owner[name] for owner in owners if name in owner), None):
            result.take(name, entry, declared)
        else:
            result.leave_out(result.origins[name], entry, f"it is no setting of {', '.join([*models, *optimizers])}")
    return result


def _settle_models(result: Converted, entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    models: list[str] = result.parameters.pop("model", [])
    pretrained = any(str(value).lower() in ("true", "yes") for value in _listed(entries.get("pretrained", {})))
    if not models:
        models = [
            "resnet18" if pretrained else max(FAMILIES, key=lambda family: len(FAMILIES[family].keys() & entries))
        ]
        result.origins.pop("model", None)
        result.notes.append(f"model: none is named that can be used, so {models[0]} stands in.")
    if pretrained:
        models = [published_model(model) or model for model in models]
    result.parameters = {"model": models, **result.parameters}
    return models


def _flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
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
    values = entry.get("values", [entry["value"]] if "value" in entry else [])
    return values if isinstance(values, list) and values else [values] if "values" in entry else []
