"""Reads the records of each earlier format as those of the next.

Format 1 knew only image classification. Each result had fixed metrics and a whole epoch, files had no digests, and
a trial's newest results were in the header of its state file. The files themselves are the same in both formats, so
a migration rewrites only the ledger. The names and values here describe format 1, and never change.

Format 2 did not look for copies before it split the images. A sweep that hpo 0.1 began also reads fewer formats, and
scales images of more than 8 bits from their full range. The migration writes all that down as keys of `data`.

Format 3 kept the central square of an image unless `data.resize` said otherwise. That becomes a key too.
"""

import json
import math
from pathlib import Path
from typing import Any

from hpo.core.hyperparameter import Hyperparameter, as_number
from hpo.core.task import VISION
from hpo.storage.checkpoints import trial_folder
from hpo.storage.files import read_header
from hpo.storage.records import Json

_MAXIMIZED = ("val_accuracy", "val_balanced_accuracy", "val_f1")
_MEASUREMENTS = ("num_parameters", "flops", "latency_ms")
_FORMATS_UNREAD_IN_0_1 = [
    f"**/*.{spelling}"
    for suffix in ("ppm", "pgm", "pbm", "pnm", "avif", "heic", "heif")
    for spelling in (suffix, suffix.upper())
]
_PROGRESS_KEY = "hpo.progress"


def sweep_from_format_1(old: Json) -> Json:
    new = dict(old)
    written, data = old["settings"]["metric"], new.pop("data")
    names = [written] if isinstance(written, str) else written
    metrics = [{"name": name, "mode": "max" if name in _MAXIMIZED else "min"} for name in names]
    new["settings"] = old["settings"] | {"metric": metrics}
    if old["settings"]["resources"]["cpus_per_trial"] == 1:  # The default of that time.
        new["settings"]["resources"] = old["settings"]["resources"] | {"cpus_per_trial": "auto"}
    new["search_space"] = {name: _cases(old["settings"]["parameters"][name]) for name in new.pop("varied")}
    new["task"] = {"kind": VISION, "details": {"classes": data["classes"]}}
    new["task"] |= {name: data[name] for name in ("description", "fingerprint")}
    new["warm_start_trials"] = [
        {"params": lesson["params"], "percentile": lesson["share_ahead"]} for lesson in new.pop("lessons", ())
    ]
    del new["trial_limit"]
    return new


def sweep_from_format_2(old: Json) -> Json:
    data = old["settings"].get("data")
    if not (data and data["path"]):
        return old
    keys: Json = {"duplicates": "keep"}
    details = dict(old["task"]["details"])
    if details.pop("reads_images_as_in_0_1", True):
        keys |= {"exclude": _FORMATS_UNREAD_IN_0_1, "levels": "full", "multi_label": False}
    settings, task = old["settings"] | {"data": data | keys}, old["task"] | {"details": details}
    return old | {"settings": settings, "task": task, "data_defaults": keys}


def sweep_from_format_3(old: Json) -> Json:
    data = old["settings"].get("data")
    if not data:
        return old
    keys: Json = {"resize": data.get("resize") or "crop"}
    settings = old["settings"] | {"data": data | keys}
    return old | {"settings": settings, "data_defaults": old.get("data_defaults", {}) | keys}


def trial_from_format_1(old: Json, metric: str, sweep_folder: Path) -> Json:
    """Also adopts the epochs that a killed run had saved, but not yet entered in the ledger."""
    new = dict(old)
    if old["state"] in ("running", "paused"):
        new |= _newer_progress(trial_folder(sweep_folder, old["number"]), len(old["history"]))
    new["history"] = _history(new["history"], metric)
    new["exclude_from_budget"] = new.pop("excused")
    measured = {name: new.pop(name, None) for name in _MEASUREMENTS}
    new["measurements"] = {name: value for name, value in measured.items() if value is not None}
    if test := old["test"]:
        new["test"] = {
            "metrics": {name: test[name] for name in ("loss", "accuracy", "balanced_accuracy", "f1")},
            "samples": test["images"],
            "details": {name: test[name] for name in ("confusion", "mistakes")},
        }
    return new


def _newer_progress(folder: Path, epochs_in_ledger: int) -> Json:
    headers = (read_header(file) for file in folder.glob("state-*.safetensors"))
    found = [json.loads(header[_PROGRESS_KEY]) for header in headers if header and _PROGRESS_KEY in header]
    newer = [progress for progress in found if len(progress["history"]) > epochs_in_ledger]
    return max(newer, key=lambda progress: len(progress["history"]), default={})


def _history(old: list[Json], metric: str) -> list[Json]:
    """Every epoch saved a state, and each one that beat all before it saved weights too."""
    history, best = [], math.inf
    for result in old:
        metrics = dict(result)
        own = {name: metrics.pop(name) for name in ("epoch", "seconds", "finished_at")}
        files = {role: {"name": f"{role}-{result['epoch']:04d}.safetensors"} for role in ("state", "weights")}
        loss = -metrics[metric] if metric in _MAXIMIZED else metrics[metric]
        history.append({**own, "metrics": metrics, **files} | ({} if loss < best else {"weights": None}))
        best = min(best, loss)
    return history


def _cases(entry: Any) -> list[Json]:
    """Format 1 kept each parameter only as it was written in the sweep file."""
    cases = entry["cases"] if isinstance(entry, dict) and "cases" in entry else [entry]
    return [{"domain": _domain(case), "when": case.get("when") if isinstance(case, dict) else None} for case in cases]


def _domain(case: Any) -> Json:
    if isinstance(case, dict) and "min" in case:
        log = Hyperparameter("", bool, False).parse(case.get("log", False))
        return {"low": as_number(case["min"]), "high": as_number(case["max"]), "log": log}
    listed = case.get("values", [case.get("value")]) if isinstance(case, dict) else case
    return {"values": [as_number(value) for value in listed] if isinstance(listed, list) else [listed]}
