"""Converts a Weights & Biases sweep file to an hpo sweep file, with a comment that lists what was lost or changed."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpo.config.building import build_space
from hpo.config.datasets import SAMPLE
from hpo.config.document import Document, document_of, read_document
from hpo.config.settings import parse_settings
from hpo.config.yaml_lines import comment, setting, shortest_form
from hpo.core.errors import InputError, suggest
from hpo.core.hyperparameter import Hyperparameter, as_number
from hpo.datasets.manifest import clean
from hpo.models.architectures import declarations_of
from hpo.vision.metrics import METRICS
from hpo.vision.schema import parameter_schema
from hpo.vision.starter.aliases import metric_name, plain
from hpo.vision.starter.wandb_parameters import Converted, convert_parameters

_SAMPLERS = {"bayes": "auto", "random": "random", "grid": "grid"}
_CANDIDATE_IMAGE_SIZES = (32, 48, 56, 64, 96, 112, 224)


def convert_wandb(path: Path, warn: Callable[[str], None]) -> str:
    """The YAML text of the hpo sweep that corresponds to the W&B sweep at `path`."""
    document = read_document(path)
    rest = _lowered(document.data)  # Each step pops the keys that it converts. Those left over are reported.
    if "data" in rest and "method" not in rest:
        raise InputError(f"{path} is a sweep file for hpo already. Start it with `hpo run`.")
    if other := _other_format(rest):
        raise InputError(
            f"{path} is {other}, and `init` converts only W&B sweep files. Start from `hpo init IMAGES`, and copy your "
            "ranges into its `parameters`."
        )
    section = rest.pop("parameters", None)
    if not isinstance(section, dict) or not section:
        raise document.error(("parameters",), "A W&B sweep file has a mapping of parameters. Add it.")
    result = convert_parameters(section)
    metric, target = _metric(rest.pop("metric", None), result)
    sweep = {**_names(rest, result), "data": _data(result), "metric": metric, **_search(document, rest, result)}
    if target is not None:
        sweep.setdefault("budget", {})["target"] = target
    for key, value in rest.items():
        result.leave_out(key, value, "it has no counterpart")
    parameters = {name: shortest_form(entry) for name, entry in result.parameters.items()}
    if fault := _fault({**sweep, "parameters": parameters}):
        warn(f"The converted file needs a change before it runs: {fault}")
    if result.stand_in:
        warn(f"{path} names no model that hpo can build, so {result.stand_in} stands in. Set `model` to yours.")
    if result.notes:
        warn(f"{len(result.notes)} thing(s) in {path} did not carry over as they were. The opening comment lists them.")

    lines = [comment(f"Converted from the W&B sweep {path.name}.")]
    if result.notes:
        lines.append(comment("Left out or changed:"))
        lines += [comment(f"  {note}") for note in result.notes]
    stand_in = "a stand-in; for your own images, write `path: FOLDER` in place of `dataset`"
    for key, value in sweep.items():
        lines.append(setting(key, value, stand_in if key == "data" and value["dataset"] == SAMPLE else ""))
    lines.append("parameters:")
    for name, entry in parameters.items():
        origin = result.origins.get(name, name)
        lines.append(setting(f"  {name}", entry, "" if origin == name else f"was {origin}"))
    return "\n".join(lines) + "\n"


def _other_format(keys: dict[str, Any]) -> str | None:
    """Names the tool whose file this is, if that is not W&B."""
    if "parameters" in keys and "method" in keys:
        return None
    is_nni_space = any(isinstance(entry, dict) and "_type" in entry for entry in keys.values())
    if is_nni_space or set(map(plain, keys)) & {"searchspace", "searchspacefile", "searchspacepath", "trialcommand"}:
        return "an NNI search space" if is_nni_space else "an NNI experiment"
    has_target = any(isinstance(entry, dict) and "_target_" in entry for entry in keys.values())
    return "a Hydra config" if has_target or keys.keys() & {"hydra", "defaults", "_target_"} else None


def _names(rest: dict[str, Any], result: Converted) -> dict[str, Any]:
    """Converts W&B's `name` and `project` to the sweep's name and its MLflow experiment."""
    names: dict[str, Any] = {}
    if (name := rest.pop("name", None)) is not None:
        names["name"] = re.sub(r"[^\w .+-]+", "-", clean(str(name))).strip(" .-")[:50] or "sweep"
        if names["name"] != clean(str(name)):
            result.notes.append(f"name: '{name}' is respelled, since it names a folder.")
    if project := rest.pop("project", None):
        names["tracking"] = {"experiment": str(project)}
    return names


def _data(result: Converted) -> dict[str, Any]:
    """The `data` section. If no image size is given, picks the one that the most patch sizes divide."""
    data = {"dataset": SAMPLE, **result.data}
    patches = result.parameters.get("patch_size")
    if isinstance(patches, list) and "image_size" not in data:
        native_size = _own_size(data["dataset"])
        sizes = (native_size, *_CANDIDATE_IMAGE_SIZES)
        size = max(sizes, key=lambda size: sum(size % patch == 0 for patch in patches if patch))
        if size != native_size:
            data["image_size"] = size
            result.notes.append(f"image_size: none is given, so {size} is chosen to suit the patch sizes.")
    return data


def _own_size(dataset: str) -> int:
    return 28 if "mnist" in dataset else 32


def _metric(section: Any, result: Converted) -> tuple[str, float | None]:
    """The metric, and the score at which the search may end."""
    keys = _lowered(section) if isinstance(section, dict) else {"name": section}
    name, goal = keys.pop("name", None), keys.pop("goal", None)
    metric = metric_name(name) or "val_accuracy"
    if name is not None and metric_name(name) is None:
        result.leave_out("metric", section, f"it is none of {', '.join(METRICS)}")
        return metric, None
    if name is not None and not re.search("val|dev", plain(name)):
        result.notes.append(f"metric: {name} becomes {metric}, since trials are compared on the validation split.")
    if goal is not None and plain(goal).startswith("max") != METRICS[metric].maximize:
        result.leave_out("metric.goal", goal, f"{metric} has its own direction")
    target = as_number(keys.pop("target", None))
    highest = 1 if METRICS[metric].maximize else math.inf
    if target is not None and not (type(target) in (int, float) and 0 < target <= highest):
        result.leave_out(
            "metric.target", target, f"{metric} never reaches it" + ". For 90%, write 0.9" * (highest == 1)
        )
        target = None
    for key, value in keys.items():
        result.leave_out(f"metric.{key}", value, "it has no counterpart")
    return metric, target


def _search(document: Document, rest: dict[str, Any], result: Converted) -> dict[str, Any]:
    """Converts W&B's `method`, `early_terminate` and `run_cap` to the `search` and `budget` sections."""
    method = rest.pop("method", "bayes")
    if (sampler := _SAMPLERS.get(plain(method))) is None:
        raise document.error(("method",), f"W&B has no method '{method}'. {suggest(method, _SAMPLERS)}")
    stopping = rest.pop("early_terminate", None)
    for key, value in _lowered(stopping).items() if isinstance(stopping, dict) else ():
        if (key, plain(value)) != ("type", "hyperband"):
            result.leave_out(f"early_terminate.{key}", value, "successive halving sets its own rungs from `epochs`")
    sections: dict[str, Any] = {"search": {"sampler": sampler, "early_stopping": "asha" if stopping else "none"}}
    if (cap := rest.pop("run_cap", None)) is not None:
        with document.blame("run_cap"):
            sections["budget"] = {"trials": Hyperparameter("run_cap", int, 1, low=1).parse(cap)}
    elif sampler != "grid":
        sections["budget"] = {"trials": 20}
        result.notes.append("run_cap: there is none, so the search ends after 20 trials. Raise it under `budget`.")
    return sections


def _fault(sweep: dict[str, Any]) -> str | None:
    """What `check` would say against the space, such as that no number of heads divides any `dim`."""
    document = document_of(sweep)
    try:
        size = sweep["data"].get("image_size") or _own_size(sweep["data"]["dataset"])
        # With no constraints, nothing is ever measured.
        settings = parse_settings(document)
        schema = parameter_schema(document, settings, describe=declarations_of, image_size=size, measure=lambda *_: 0)
        build_space(document, settings, schema)
    except InputError as error:
        return str(error).removeprefix(f"{document.origin}: ")
    return None


def _lowered(section: dict[str, Any]) -> dict[str, Any]:
    """A copy of `section` with its keys in snake_case."""
    return {re.sub(r"[\s-]+", "_", key.strip().lower()): value for key, value in section.items()}
