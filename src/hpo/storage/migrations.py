"""Reads the records of each earlier format as those of the next.

Format 1 knew only image classification. Each result had fixed metrics and a whole epoch, files had no digests, and
a trial's newest results were in the header of its state file. The files themselves are the same in both formats, so
a migration rewrites only the ledger. The names and values here describe format 1, and never change.

Format 2 did not look for copies before it split the images. A sweep that hpo 0.1 began also reads fewer formats, and
scales images of more than 8 bits from their full range. The migration writes all that down as keys of `data`.

Format 3 kept the central square of an image unless `data.resize` said otherwise. That becomes a key too. It also
compared results in pairs, on the images that both had been validated on, or by cross-validation. The migration gives
them the margins that keep that order, since only the best trials' best weights were kept.
"""

import json
import math
from collections.abc import Callable
from functools import cmp_to_key, partial
from pathlib import Path
from typing import Any

from hpo.core.hyperparameter import Hyperparameter, as_number
from hpo.core.metric import Metric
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
_BARELY = 1e-9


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


def trials_from_format_3(trials: list[Json], metric: Metric, saved_history: Callable[[int], list[Json]]) -> None:
    """Adds the margins, in place. It first adopts the results that a killed run had saved but not yet entered."""
    for trial in (each for each in trials if each["state"] == "running" and each["config"].get("epochs") == "auto"):
        trial["history"] += saved_history(trial["number"])[len(trial["history"]) :]
    results = [result for trial in trials for result in trial["history"]]
    if not any(result.get("sample_size") or result.get("cv_score") is not None for result in results):
        return
    pairwise = cmp_to_key(partial(_compare_as_format_3, metric))

    def rank_behind(result: Json, loss_ahead: float) -> float:
        own_loss = metric.loss(result["metrics"][metric.name])
        result["margin"] = min(result.get("cv_margin", 0.0), own_loss - loss_ahead - _BARELY)
        return float(own_loss - result["margin"])

    def best_of(trial: Json) -> Json:
        last: Json = trial["history"][-1]
        return last if last.get("single_pass") else min(trial["history"], key=pairwise)

    scored = [trial for trial in trials if trial["history"]]
    scored.sort(key=lambda each: (metric.loss(best_of(each)["metrics"][metric.name]), -each["history"][-1]["epoch"]))
    ranked, unranked = list[Json](), list[Json]()
    for trial in scored:
        is_broken = trial["state"] in ("diverged", "out_of_memory", "failed")
        (ranked if trial["in_space"] and trial["replica_of"] is None and not is_broken else unranked).append(trial)
    for order in (sorted(ranked, key=lambda trial: pairwise(best_of(trial))), *([trial] for trial in unranked)):
        loss = -math.inf
        for trial in order:
            best = best_of(trial)
            loss = rank_behind(best, loss)
            for result in (each for each in trial["history"] if each is not best):
                rank_behind(result, loss)


def _compare_as_format_3(metric: Metric, one: Json, other: Json) -> int:
    """Negative if `one` was the better result."""
    sizes = [result.get("sample_size") or math.inf for result in (one, other)]
    scores, margin = (one["metrics"][metric.name], other["metrics"][metric.name]), 0.0
    cv_scores = one.get("cv_score"), other.get("cv_score")
    if None not in cv_scores and (one["epoch"], sizes[0]) == (other["epoch"], sizes[1]):
        scores = cv_scores
    elif sizes[0] != sizes[1]:
        for pair in zip(one.get("sample_scores", ()), other.get("sample_scores", ()), strict=False):
            scores = scores if None in pair else pair
        if min(sizes) < 500:
            margin = math.copysign(1 / math.sqrt(min(sizes)), sizes[1] - sizes[0])
    if cv_scores.count(None) == 1:
        margin += other.get("cv_margin", 0.0) - one.get("cv_margin", 0.0)
    difference = metric.loss(scores[0]) - metric.loss(scores[1]) + margin
    return (difference > 0) - (difference < 0)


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
