"""Converts a Weights & Biases sweep file to a sweep of the same program, with a comment that lists what has changed."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hpo.config.document import Document, Key, read_document
from hpo.config.yaml_lines import comment, flow, setting
from hpo.core.errors import InputError, suggest
from hpo.core.hyperparameter import as_number

_SAMPLERS = {"bayes": "auto", "random": "random", "grid": "grid"}
_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_BELL_SHAPED = ("normal", "log_normal", "beta")
_QUANTISABLE = ("uniform", "log_uniform", "log_uniform_values", *_BELL_SHAPED)
_DISTRIBUTIONS = (
    *_QUANTISABLE,
    *(f"q_{kind}" for kind in _QUANTISABLE),
    *("int_uniform", "inv_log_uniform", "inv_log_uniform_values"),
)

Note = Callable[[str], None]
"""Records a remark for the comment at the top of the converted file."""


def convert_wandb(path: Path, warn: Callable[[str], None]) -> str:
    """The YAML text of the hpo sweep that corresponds to the W&B sweep at `path`."""
    document, notes = read_document(path), list[str]()
    rest = _lowered(document.data)  # Each step pops the keys that it converts. Those left over are reported.
    if "method" not in rest and rest.keys() & {"data", "train", "budget"}:
        raise InputError(f"{path} is a sweep file for hpo already. Start it with `hpo run`.")
    section = rest.pop("parameters", None)
    if not isinstance(section, dict) or not section:
        raise InputError(
            f"{path} has no `parameters`, so it is no W&B sweep file, and `init` converts no other. To tune your "
            "program, write a sweep file with `command`, `metric` and `parameters`."
        )
    sweep: dict[str, Any] = _names(rest) | {"command": _command(document, rest)}
    sweep["metric"], target = _metric(document, rest.pop("metric", None), notes.append)
    sweep |= _search(document, rest, target, notes.append)
    parameters = dict(_parameters(document, section, ("parameters",), notes.append))
    notes += [f"{key}: {flow(value)} is left out, since it has no counterpart." for key, value in rest.items()]

    name = sweep["metric"]["name"]
    printing = f"hpo reads what the program prints, and not wandb.log. Have it print a line such as `{name}=0.5`."
    warn(printing)
    if notes:
        warn(f"{len(notes)} thing(s) in {path} did not carry over as they were. The opening comment lists them.")
    lines = [
        comment(f"Converted from the W&B sweep {path.name}. Keep this file in the same folder."),
        comment(printing),
    ]
    lines += [comment("Left out or changed:")] * bool(notes) + [comment(f"  {note}") for note in notes]
    lines += [*(setting(key, value) for key, value in sweep.items()), "parameters:"]
    return "\n".join([*lines, *_parameter_lines(parameters, "  "), ""])


def _names(rest: dict[str, Any]) -> dict[str, Any]:
    """W&B's `name` and `project`, as the sweep's name and its MLflow experiment."""
    names: dict[str, Any] = {}
    if (name := rest.pop("name", None)) is not None:
        names["name"] = re.sub(r"[^\w .+-]+", "-", str(name)).strip(" .-")[:50] or "sweep"
    if project := rest.pop("project", None):
        names["tracking"] = {"experiment": str(project)}
    return names


def _command(document: Document, rest: dict[str, Any]) -> list[str]:
    program, written = rest.pop("program", None), rest.pop("command", None) or _DEFAULT_COMMAND
    if not isinstance(written, list):
        raise document.error(("command",), "In a W&B sweep file this is a list, with one argument in each entry.")
    words = [str(word) for word in written if word != "${env}"]
    if not program and any("${program}" in word for word in words):
        raise document.error(("program",), "This file does not name its program. Add `program: train.py`.")
    words = [word.replace("${interpreter}", "python").replace("${program}", str(program)) for word in words]
    return ["env", *words] if words and "=" in words[0] else words


def _metric(document: Document, section: Any, note: Note) -> tuple[dict[str, str], float | None]:
    """The metric, and the score at which the search may end."""
    keys = _lowered(section) if isinstance(section, dict) else {"name": section}
    name, goal = keys.pop("name", None), str(keys.pop("goal", "minimize")).strip().lower()
    if not name:
        raise document.error(("metric",), "hpo ranks trials by a metric. Add `metric: {name: NAME, goal: minimize}`.")
    if goal[:3] not in ("min", "max"):
        raise document.error(("metric", "goal"), f"'{goal}' is no goal. Write minimize or maximize.")
    with document.blame("metric", "target"):
        target = _number(keys, "target") if "target" in keys else None
    for key in keys.keys() - {"target"}:
        note(f"metric.{key}: {flow(keys[key])} is left out, since it has no counterpart.")
    return {"name": str(name), "mode": goal[:3]}, target


def _search(document: Document, rest: dict[str, Any], target: float | None, note: Note) -> dict[str, Any]:
    """W&B's `method`, `early_terminate` and `run_cap`, as the `search` and `budget` sections."""
    method = str(rest.pop("method", "bayes")).strip().lower()
    if method not in _SAMPLERS:
        raise document.error(("method",), f"W&B has no method '{method}'. {suggest(method, _SAMPLERS)}")
    if stopping := rest.pop("early_terminate", None):
        note("early_terminate: successive halving takes its rungs from the length of the first trial that ends.")
    budget: dict[str, float] = {} if target is None else {"target": target}
    if "run_cap" in rest:
        with document.blame("run_cap"):
            budget["trials"] = int(_number(rest, "run_cap"))
        del rest["run_cap"]
    elif method != "grid":
        budget["trials"] = 20
        note("run_cap: there is none, so the search ends after 20 trials. Raise it under `budget`.")
    search = {"sampler": _SAMPLERS[method], "early_stopping": "asha" if stopping else "none"}
    return {"search": search} | ({"budget": budget} if budget else {})


class _Group(dict[str, Any]):
    """Nested parameters, as opposed to one parameter's entry."""


def _parameters(document: Document, section: Mapping[str, Any], key: Key, note: Note) -> Iterator[tuple[str, Any]]:
    for name, written in section.items():
        path = ".".join(str(step) for step in (*key, name) if step != "parameters")
        entry = (
            _lowered(written)
            if isinstance(written, dict)
            else {"values" if isinstance(written, list) else "value": written}
        )
        if isinstance(entry.get("parameters"), dict):
            yield name, _Group(_parameters(document, entry["parameters"], (*key, name, "parameters"), note))
        elif "value" in entry:
            yield name, {"value": entry["value"]} if isinstance(entry["value"], list | dict) else entry["value"]
        elif "values" in entry:
            if "probabilities" in entry:
                note(f"{path}.probabilities is left out, so all values are as likely.")
            yield name, {"values": entry["values"] if isinstance(entry["values"], list) else [entry["values"]]}
        else:
            with document.blame(*key, name):
                converted = _range(entry, path, note)
            yield name, converted


def _parameter_lines(parameters: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, entry in parameters.items():
        if isinstance(entry, _Group):
            yield f"{indent}{flow(name)}:"
            yield from _parameter_lines(entry, f"{indent}  ")
        else:
            yield setting(f"{indent}{flow(name)}", entry)


def _range(entry: Mapping[str, Any], path: str, note: Note) -> dict[str, Any]:
    """A W&B distribution as a uniform or a log-uniform range. Raises a ValueError if it gives none."""
    is_whole = all(type(entry.get(bound)) is int for bound in ("min", "max"))
    kind = str(entry.get("distribution", "int_uniform" if is_whole else "uniform")).strip().lower()
    if kind not in _DISTRIBUTIONS:
        raise ValueError(f"W&B has no distribution '{kind}'. {suggest(kind, _DISTRIBUTIONS)}")
    try:
        low, high = _bounds(kind.removeprefix("q_"), entry, path, note)
    except OverflowError:
        raise ValueError(f"{kind} takes exponents, and these are too large. Did you mean log_uniform_values?") from None
    step = _number(entry, "q", 1) if kind.startswith("q_") else 1 if kind == "int_uniform" else None
    if step is not None and step <= 0:
        raise ValueError(f"q is {step:g}. Make it larger than 0.")
    if step is not None:  # W&B rounds to multiples of q, and hpo counts steps from min.
        low, high = max(round(low / step), 1 if "log" in kind else -math.inf) * step, round(high / step) * step
    if low > high or ("log" in kind and low <= 0):
        raise ValueError("min must lie below max and, on a log scale, above 0.")
    if step is not None and step % 1 == 0:
        converted = {"min": int(low), "max": int(high), "type": "int"} | ({"q": int(step)} if step > 1 else {})
    else:
        converted = {"min": float(f"{low:.10g}"), "max": float(f"{high:.10g}")} | ({"q": step} if step else {})
    return converted | ({"log": True} if "log" in kind else {})


def _bounds(kind: str, entry: Mapping[str, Any], path: str, note: Note) -> tuple[float, float]:
    """A distribution's ends as values of the parameter, also where W&B gives exponents or a mean and a deviation."""
    if kind in _BELL_SHAPED:
        mean, deviation = _number(entry, "mu", 0), _number(entry, "sigma", 1)
        if kind == "beta":
            a, b = _number(entry, "a", 1), _number(entry, "b", 1)
            if min(a, b) <= 0:
                raise ValueError("a and b must be above 0.")
            mean, deviation = a / (a + b), math.sqrt(a * b / (a + b + 1)) / (a + b)
        note(f"{path}: {kind} becomes an even range, two standard deviations to each side of its mean.")
        low, high = mean - 2 * deviation, mean + 2 * deviation
        low, high = (max(low, 0), min(high, 1)) if kind == "beta" else (low, high)
    else:
        low, high = _number(entry, "min"), _number(entry, "max")
    if kind == "log_uniform" and 0 < low < high <= 1:
        note(
            f"{path}: log_uniform's bounds are exponents, and are converted as such. If they were meant as values, "
            f"write {{min: {low:g}, max: {high:g}, log: true}}."
        )
    if kind == "inv_log_uniform":
        low, high = -high, -low
    if kind in ("log_uniform", "inv_log_uniform", "log_normal"):
        return float(f"{math.exp(low):.6g}"), float(f"{math.exp(high):.6g}")
    return (float(f"{low:.6g}"), float(f"{high:.6g}")) if kind in _BELL_SHAPED else (low, high)


def _number(entry: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = as_number(entry.get(key, default))
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e100:
        raise ValueError(f"`{key}` is missing. Add it." if value is None else f"`{key}` is {value!r}. Give a number.")
    return value


def _lowered(section: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `section` with its keys in snake_case."""
    return {re.sub(r"[\s-]+", "_", key.strip().lower()): value for key, value in section.items()}
