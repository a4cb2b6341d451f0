"""Test accuracy against wall time: hpo and a stock Ray Tune script, on the same ViT space, images and cores.

    python -m experiments.speed.head_to_head RESULTS.jsonl --fashion-mnist FOLDER --cifar FOLDER [--plot FILE.png]

Each finished run is appended to RESULTS.jsonl and is not run again, so the benchmark can be done in parts. Without a
data folder, the script only reports what that file holds. README.md here has the method.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

from experiments.speed.contest import image_arrays, run_hpo, run_stock, stock_test_accuracies
from experiments.speed.stock import WORKERS

SEEDS = {"Fashion-MNIST": 5, "CIFAR-10": 3}
STOCK_MINUTES = 8
READ_AT_MINUTES = (0.5, 1, 2, 3, 4, 6, 8)
ASHA = {"grace_period": 1, "reduction_factor": 4}
STOCK_EPOCHS = {"stock-2": 2, "stock-5": 5}
HPO_MINUTES = {"hpo-1": 1, "hpo-2": 2, "hpo-4": 4, "full-0.8": 0.8}
"""`full` is hpo with all that it has, and gets a tenth of stock's time."""


def shared_space(side: int) -> dict:
    """It has no `start` values, and nothing that the stock script lacks."""
    return {
        "model": "vit",
        "batch_size": 128,
        "augmentation": "none",
        "dim": [48, 64, 96, 128],
        "depth": {"min": 2, "max": 6},
        "heads": [2, 4],
        "patch_size": [4, side // 4],
        "mlp_ratio": [1, 2, 3],
        "dropout": {"min": 0.0, "max": 0.2},
        "lr": {"min": 1e-4, "max": 1e-2, "log": True},
        "weight_decay": {"min": 1e-3, "max": 0.3, "log": True},
    }


def full_space(side: int) -> dict:
    """The same sizes with Muon and the convolutional stem. The `start` values are those of search_spaces/vit.yaml."""
    space = shared_space(side) | {"optimizer": "muon", "conv_stem": True}
    space["lr"] = {"min": 2e-3, "max": 2e-2, "log": True}
    starts = {"dim": 64, "depth": 3, "heads": 4, "patch_size": side // 4, "mlp_ratio": 2, "dropout": 0.03, "lr": 1e-2}
    for name, start in starts.items():
        space[name] = ({"values": space[name]} if isinstance(space[name], list) else space[name]) | {"start": start}
    return space


def measure(arm: str, data: dict, arrays: dict, seed: int, home: Path) -> dict:
    """One run. `test` has the test accuracy of the model that validation had chosen, by minutes."""
    side = arrays["train_pixels"].shape[1]
    if arm in STOCK_EPOCHS:
        parameters = shared_space(side) | {"epochs": STOCK_EPOCHS[arm]}
        task = {"parameters": parameters, "trials": -1, "seed": seed, "asha": ASHA, "seconds": 60 * STOCK_MINUTES}
        run = run_stock(task, home, arrays)
        test = stock_test_accuracies(home, arrays, {minutes: run.began + 60 * minutes for minutes in READ_AT_MINUTES})
    else:
        sweep = {
            "data": data,
            "budget": {"time": 60 * HPO_MINUTES[arm]},
            "resources": {"gpus_per_trial": 0, "max_concurrent": WORKERS},
            "search": {"seed": seed},
            "parameters": (full_space if arm.startswith("full") else shared_space)(side) | {"epochs": "auto"},
        }
        run = run_hpo(sweep, home)
        test = {HPO_MINUTES[arm]: run.test_accuracy}
    return {
        "test": test,
        "val": max(accuracy for _, accuracy in run.results),
        "first_result_seconds": run.results[0][0],
        "seconds": run.seconds,
        "trials": run.trials,
    }


def better_stock(runs: list[dict]) -> str | None:
    """The `epochs` setting with the higher final test accuracy, over the seeds on which both have run."""
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    for run in (run for run in runs if run["arm"] in STOCK_EPOCHS):
        scores[run["arm"]][run["seed"]] = run["test"][str(STOCK_MINUTES)]
    common = set.intersection(*map(set, scores.values())) if scores else ()
    return max(scores, key=lambda arm: sum(scores[arm][seed] for seed in common), default=None)


def curves(runs: list[dict]) -> dict[str, dict[float, list[float]]]:
    """For each side, the seeds' test accuracies by minutes. A seed that had no model yet is left out."""
    stock = better_stock(runs)
    names = {stock: f"Stock, {STOCK_EPOCHS.get(stock)} epochs", "hpo": "hpo", "full": "hpo with all that it has"}
    sides: dict[str, dict[float, list[float]]] = {name: defaultdict(list) for name in names.values()}
    for run in runs:
        if name := names.get(run["arm"]) or names.get(run["arm"].split("-")[0]):
            for minutes, accuracy in run["test"].items():
                sides[name][float(minutes)] += [accuracy] if accuracy is not None else []
    return {name: {at: found for at, found in sorted(side.items()) if found} for name, side in sides.items() if side}


def print_table(name: str, runs: list[dict]) -> None:
    times = sorted({*HPO_MINUTES.values(), STOCK_MINUTES})
    print(f"\n| {name} | {' | '.join(f'{minutes:g} min' for minutes in times)} |\n|---|{'--:|' * len(times)}")
    for side, curve in curves(runs).items():
        print(f"| {side} | {' | '.join(_cell(curve.get(minutes, [])) for minutes in times)} |")


def _cell(accuracies: list[float]) -> str:
    spread = f" ± {100 * stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
    return f"{100 * fmean(accuracies):.1f}{spread} ({len(accuracies)})" if accuracies else ""


def plot(runs_by_data: dict[str, list[dict]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(4.5 * len(runs_by_data), 3.4), layout="constrained")
    panels = figure.subplots(1, len(runs_by_data), squeeze=False)[0]
    for panel, (name, runs) in zip(panels, runs_by_data.items(), strict=True):
        for (side, curve), colour in zip(curves(runs).items(), ("#6b7280", "#2563eb", "#16a34a"), strict=False):
            panel.plot(list(curve), [fmean(seeds) for seeds in curve.values()], "o-", label=side, color=colour)
            for minutes, seeds in curve.items():
                panel.plot([minutes] * len(seeds), seeds, ".", color=colour, alpha=0.35)
        panel.set(title=name, xlabel="minutes since the command", xlim=0)
        panel.spines[["top", "right"]].set_visible(False)
        panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        panel.legend(loc="lower right", frameon=False)
    panels[0].set_ylabel("test accuracy (dots are seeds)")
    figure.savefig(file, dpi=130)


def main() -> None:
    arms = [*STOCK_EPOCHS, *HPO_MINUTES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--fashion-mnist", type=Path, help="the folder of its four IDX files")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10 as image files, in train/CLASS/ and test/CLASS/")
    parser.add_argument("--arms", nargs="+", choices=arms, default=arms, help="stock-EPOCHS, hpo-MINUTES, full-MINUTES")
    parser.add_argument("--seeds", nargs="+", type=int, help="0 to 4 for Fashion-MNIST, and 0 to 2 for CIFAR-10")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    options = parser.parse_args()
    options.results.touch()
    runs = [json.loads(line) for line in options.results.read_text().splitlines()]

    sections = {}
    if options.fashion_mnist:
        sections["Fashion-MNIST"] = {"dataset": "fashion_mnist", "root": str(options.fashion_mnist.resolve())}
    if options.cifar:
        sections["CIFAR-10"] = {"path": str(options.cifar.resolve()), "image_size": 32}
    for name, data in sections.items():
        arrays = image_arrays(data)  # This also fills hpo's cache, so neither side pays for decoding.
        done = {(run["seed"], run["arm"]) for run in runs if run["data"] == name}
        wanted = ((seed, arm) for seed in options.seeds or range(SEEDS[name]) for arm in options.arms)
        for seed, arm in (each for each in wanted if each not in done):
            with tempfile.TemporaryDirectory() as home:
                figures = measure(arm, data, arrays, seed, Path(home))
            line = json.dumps({"data": name, "arm": arm, "seed": seed, **figures})
            runs.append(json.loads(line))
            with options.results.open("a") as file:
                print(line, file=file)
            print(line, file=sys.stderr)

    runs_by_data = {name: found for name in SEEDS if (found := [run for run in runs if run["data"] == name])}
    for name, found in runs_by_data.items():
        print_table(name, found)
    if options.plot:
        plot(runs_by_data, options.plot)


if __name__ == "__main__":
    main()
