"""What a sweep costs besides training: hpo against the stock script, side by side.

python -m experiments.speed.overhead [--only start|trials] [--share FOLDER]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from experiments.speed.contest import Run, image_arrays, run_hpo, run_stock
from hpo.storage.ledger import Ledger

REPEATS = 3
LR = {"min": 1e-4, "max": 1e-2, "log": True}
VIT = {"model": "vit", "dim": 64, "depth": 4, "heads": 4, "patch_size": 7, "mlp_ratio": 2, "dropout": 0}
RECIPE = {"epochs": 1, "batch_size": 128, "augmentation": "none", "weight_decay": 0.05, "lr": LR}


def linear(image_size: int, channels: int, num_classes: int):
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(channels * image_size**2, num_classes))


def start(home: Path) -> None:
    """From the command to the first epoch of a small ViT on the bundled sample."""
    sweep = {"data": {"dataset": "fashion_mnist_sample"}, "budget": {"trials": 2}, "parameters": VIT | RECIPE}
    task = {"parameters": VIT | RECIPE, "trials": 2, "seed": 0}
    arrays = image_arrays(sweep["data"])
    pairs = [(run_hpo(sweep, home / f"hpo{i}"), run_stock(task, home / f"stock{i}", arrays)) for i in range(REPEATS)]
    ours, stock = (median(run.results[0][0] for run in side) for side in zip(*pairs, strict=True))
    print(f"Start to first result: {ours:.1f} s against {stock:.1f} s, {ours / stock:.2f} of stock's", flush=True)


def trivial_sweep(home: Path, trials: int) -> dict:
    """Our trials cannot be empty: each builds a model, trains a step, validates, and saves a checkpoint."""
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)):
        (folder := home / "noise" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    parameters = {"model": "experiments.speed.overhead:linear", **RECIPE}
    return {"data": {"path": str(home / "noise")}, "budget": {"trials": trials}, "parameters": parameters}


def trials(home: Path) -> None:
    def milliseconds(run: Run) -> tuple[float, float]:
        """Between results; and until the process has ended, with MLflow complete and our report written."""
        first, last, gaps = run.results[0][0], run.results[-1][0], len(run.results) - 1
        return 1000 * (last - first) / gaps, 1000 * (run.seconds - first) / gaps

    runs = {
        "stock, 100 trials": lambda at: run_stock({"parameters": RECIPE, "trials": 100, "seed": 0}, at),
        "hpo, 100 trials": lambda at: run_hpo(trivial_sweep(home, 100), at),
        "hpo, 1000 trials": lambda at: run_hpo(trivial_sweep(home, 1000), at),
    }
    for name, run in runs.items():
        between, in_all = milliseconds(run(folder := home / name.replace(", ", "-").replace(" ", "-")))
        print(f"Cost per trivial trial, {name}: {between:.0f} ms; {in_all:.0f} ms with the ending", flush=True)
    for arguments in (["--help"], ["status", folder / "sweep"], ["status", folder / "sweep", "--json"]):
        words = " ".join(word for word in arguments if isinstance(word, str))
        print(f"hpo {words}: {median(command_seconds(arguments) for _ in range(5)):.2f} s", flush=True)


def command_seconds(arguments: list) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "hpo", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def share(folder: Path, workers: int = 2) -> None:
    """From the first epoch's start until a worker first goes idle for good, which begins the tail."""
    epochs = [result for trial in Ledger(folder).trials for result in trial.history]
    spans = sorted((result.finished_at - result.seconds, result.finished_at) for result in epochs)
    first = spans[workers - 1][0]
    last = max(begin for begin, _ in spans if sum(a <= begin < b for a, b in spans) >= workers)
    busy = sum(max(0.0, min(end, last) - max(begin, first)) for begin, end in spans)
    print(f"Workers' time spent in epochs: {busy / (workers * (last - first)):.0%} of {last - first:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["start", "trials"])
    parser.add_argument("--share", type=Path, metavar="FOLDER", help="only how busy a finished sweep kept two workers")
    options = parser.parse_args()
    if options.share:
        return share(options.share)
    with tempfile.TemporaryDirectory() as home:
        for part in (start, trials):
            if options.only in (None, part.__name__):
                part(Path(home))
    return None


if __name__ == "__main__":
    main()
