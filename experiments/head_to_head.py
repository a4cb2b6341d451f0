"""A real ViT sweep on Fashion-MNIST images: hpo against the stock script, on one space, split and machine.

python experiments/head_to_head.py [--seeds 3] [--plot docs/images/head-to-head.png]

Stock runs its trials to the end. hpo then gets the best validation accuracy that stock found as its target, and
stock's whole running time as its limit. Each clock starts with the command.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import geometric_mean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # Makes this folder importable.

from experiments.contest import Run, run_hpo, run_stock
from experiments.stock import WORKERS

TRIALS = 24
ASHA = {"grace_period": 1, "reduction_factor": 4}
SPACE = {  # With no `start` values, and nothing that the stock script lacks, such as Muon or a convolutional stem.
    "model": "vit",
    "epochs": 10,
    "batch_size": 128,
    "augmentation": "none",
    "dim": [48, 64, 96, 128],
    "depth": {"min": 2, "max": 6},
    "heads": [2, 4],
    "patch_size": [4, 7],
    "mlp_ratio": [1, 2, 3],
    "dropout": {"min": 0.0, "max": 0.2},
    "lr": {"min": 1e-4, "max": 1e-2, "log": True},
    "weight_decay": {"min": 1e-3, "max": 0.3, "log": True},
}


@dataclass(frozen=True)
class Race:
    stock: Run
    ours: Run

    @property
    def target(self) -> float:
        return best_of(self.stock)

    def seconds(self, run: Run) -> float | None:
        """Until the run first reached the target."""
        return next((at for at, accuracy in run.results if accuracy >= self.target - 1e-9), None)


def best_of(run: Run) -> float:
    return max(accuracy for _, accuracy in run.results)


def race(seed: int, home: Path) -> Race:
    stock = run_stock({"parameters": SPACE, "trials": TRIALS, "seed": seed, "asha": ASHA}, home / f"stock-{seed}")
    sweep = {
        "data": {"dataset": "fashion_mnist_sample"},
        "budget": {"time": f"{stock.seconds:.0f}s", "target": best_of(stock)},
        "resources": {"gpus_per_trial": 0, "max_concurrent": WORKERS},
        "search": {"seed": seed},
        "parameters": SPACE,
    }
    return Race(stock, run_hpo(sweep, home / f"hpo-{seed}"))


def row(seed: int, race: Race) -> str:
    theirs, ours = race.seconds(race.stock), race.seconds(race.ours)
    reached = f"{ours:.0f} s | {theirs / ours:.1f}x" if ours else f"never ({best_of(race.ours):.1%}) | "
    return (
        f"| {seed} | {race.target:.1%} | {race.stock.seconds:.0f} s | {theirs:.0f} s | {reached} "
        f"| {race.stock.test_accuracy:.1%} | {race.ours.test_accuracy:.1%} |"
    )


def plot(races: list[Race], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(3 * len(races), 3), layout="constrained")
    panels = figure.subplots(1, len(races), sharey=True, squeeze=False)[0]
    for seed, (panel, race) in enumerate(zip(panels, races, strict=True)):
        for name, run, colour in [("hpo", race.ours, "#2563eb"), ("stock Ray Tune", race.stock, "#6b7280")]:
            times, accuracies = zip(*run.results, strict=True)
            panel.step(times, list(accumulate(accuracies, max)), where="post", label=name, color=colour)
            panel.plot(race.seconds(run) or [], [race.target] * bool(race.seconds(run)), "o", color=colour)
        panel.axhline(race.target, color="#9ca3af", linestyle=":", linewidth=1)
        panel.set(title=f"seed {seed}", xlabel="seconds since the command", xlim=0, ylim=(0.7, 0.9))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("best validation accuracy")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[0].legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    options, races = parser.parse_args(), []
    print("| Seed | Target | Stock's sweep | Stock there after | hpo there after | Sooner | Test, stock | Test, hpo |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as home:
        for seed in range(options.seeds):
            races.append(race(seed, Path(home)))
            print(row(seed, races[-1]), flush=True)
    if arrived := [race for race in races if race.seconds(race.ours)]:
        sooner = geometric_mean(race.seconds(race.stock) / race.seconds(race.ours) for race in arrived)
        whole = geometric_mean(race.stock.seconds / race.seconds(race.ours) for race in arrived)
        print(f"\nOver the {len(arrived)} of {len(races)} seeds in which hpo got there, by the geometric mean:")
        print(f"{sooner:.1f}x sooner than stock got there, and {whole:.1f}x sooner than stock's sweep ended")
    if options.plot:
        plot(races, options.plot)


if __name__ == "__main__":
    main()
