"""Runs one sweep on either side, as a process of its own, and notes when each result came."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import hpo
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.storage.ledger import Ledger


@dataclass(frozen=True)
class Run:
    began: float
    """The Unix time at which the command was given."""
    seconds: float
    results: list[tuple[float, float]]
    """Seconds since then, and the validation accuracy, of each result in order."""
    trials: int
    """Those that have a result."""
    test_accuracy: float | None = None


def run_hpo(sweep: dict, home: Path) -> Run:
    began, seconds = _timed(["hpo", "run", "--output", home], {"name": "sweep", **sweep}, home)
    trials = [trial for trial in Ledger(home / "sweep").trials if trial.history]
    results = sorted((r.finished_at - began, r.metrics["val_accuracy"]) for trial in trials for r in trial.history)
    return Run(began, seconds, results, len(trials), hpo.open_sweep(home / "sweep").best.test_accuracy)


def run_stock(task: dict, home: Path, arrays: dict | None = None) -> Run:
    """Without the `arrays` of `image_arrays`, its trials train nothing."""
    home.mkdir(parents=True, exist_ok=True)
    if arrays is not None:
        np.savez(home / "arrays.npz", **arrays)
        task = {**task, "arrays": str(home / "arrays.npz")}
    began, seconds = _timed(["experiments.speed.stock"], task, home)
    lines = _stock_results(home)
    results = [(line["at"] - began, line["val_accuracy"]) for line in lines]
    return Run(began, seconds, results, len({line["trial"] for line in lines}))


def _timed(command: list, task: dict, home: Path) -> tuple[float, float]:
    home.mkdir(parents=True, exist_ok=True)
    (file := home / "task.json").write_text(json.dumps(task))
    with (home / "output.log").open("w") as log:
        began = time.time()
        subprocess.run(
            [sys.executable, "-m", *command, file], stdout=log, stderr=log, check=True, cwd=Path(__file__).parents[2]
        )
    return began, time.time() - began


def image_arrays(data: dict) -> dict[str, np.ndarray]:
    """The images of a sweep file's `data` section, decoded and split as hpo does it."""
    images = load(Source(**{key: Path(value) if key in ("root", "path") else value for key, value in data.items()}))
    arrays = {"mean": np.array(images.mean), "std": np.array(images.std)}
    for split, rows in images.splits.items():
        arrays |= {f"{split}_pixels": images.pixels[rows], f"{split}_labels": images.labels[rows]}
    return arrays


def stock_test_accuracies(home: Path, arrays: dict, moments: dict[float, float]) -> dict[float, float | None]:
    """At each Unix time in `moments`, the test accuracy of the best validated weights so far. Stock is not charged."""
    import torch

    from experiments.speed import peers

    lines, test = _stock_results(home), peers.normalised(arrays, "test")
    _, side, _, channels = arrays["test_pixels"].shape

    @cache
    def score(index: int) -> float:
        line = lines[index]
        model = peers.model_for(line, image_size=side, channels=channels, classes=10)
        model.load_state_dict(torch.load(home / f"{line['trial']}-{line['epoch']}.pt"))
        return peers.accuracy(model, peers.batches(test, 256))

    def at(moment: float) -> float | None:
        so_far = [index for index, line in enumerate(lines) if line["at"] <= moment]
        return score(max(so_far, key=lambda index: lines[index]["val_accuracy"])) if so_far else None

    return {key: at(moment) for key, moment in moments.items()}


def _stock_results(home: Path) -> list[dict]:
    return [json.loads(line) for line in (home / "results.jsonl").read_text().splitlines()]
