"""Runs one sweep on either side, as a process of its own, and notes when each result came."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hpo
from hpo.config.datasets import SAMPLE
from hpo.storage.ledger import Ledger
from hpo.vision.data.loading import load
from hpo.vision.data.source import Source


@dataclass(frozen=True)
class Run:
    results: list[tuple[float, float]]
    """Seconds since the command was given, and the validation accuracy, of each epoch in order."""
    seconds: float
    test_accuracy: float | None


def run_hpo(sweep: dict, home: Path) -> Run:
    began, seconds = _timed(["hpo", "run", "--output", home], {"name": "sweep", **sweep}, home)
    epochs = [result for trial in Ledger(home / "sweep").trials for result in trial.history]
    results = sorted((result.finished_at - began, result.metrics["val_accuracy"]) for result in epochs)
    return Run(results, seconds, hpo.open_sweep(home / "sweep").best.test_accuracy)


def run_stock(task: dict, home: Path, *, trains: bool = True) -> Run:
    """A task that trains gets the images of the bundled sample, split as hpo splits them."""
    home.mkdir(parents=True)
    if trains:
        np.savez(home / "arrays.npz", **(arrays := _sample_arrays()))
        task = {**task, "arrays": str(home / "arrays.npz")}
    began, seconds = _timed(["experiments.stock"], task, home)
    lines = [json.loads(line) for line in (home / "results.jsonl").read_text().splitlines()]
    best = max(lines, key=lambda line: line["val_accuracy"])
    test_accuracy = _test(best, arrays, home) if trains else None
    return Run([(line["at"] - began, line["val_accuracy"]) for line in lines], seconds, test_accuracy)


def _timed(command: list, task: dict, home: Path) -> tuple[float, float]:
    home.mkdir(parents=True, exist_ok=True)
    (file := home / "task.json").write_text(json.dumps(task))
    with (home / "output.log").open("w") as log:
        began = time.time()
        subprocess.run(
            [sys.executable, "-m", *command, file], stdout=log, stderr=log, check=True, cwd=Path(__file__).parents[1]
        )
    return began, time.time() - began


def _sample_arrays() -> dict[str, np.ndarray]:
    images = load(Source(dataset=SAMPLE))
    arrays = {"mean": np.array(images.mean), "std": np.array(images.std)}
    for split, rows in images.splits.items():
        arrays |= {f"{split}_pixels": images.pixels[rows], f"{split}_labels": images.labels[rows]}
    return arrays


def _test(best: dict, arrays: dict, home: Path) -> float:
    import torch

    from experiments import peers

    model = peers.model_for(best, image_size=28, channels=1, classes=10)
    model.load_state_dict(torch.load(home / f"{best['trial']}.pt"))
    return peers.accuracy(model, torch.utils.data.DataLoader(peers.Images.of(arrays, "test", "none"), 256))
