"""The cost of an Optuna trial: instant ones under plain Python, under `hpo run SCRIPT`, and as `train` in a sweep file.

python -m experiments.speed.optuna_trials [--trials 1000]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

SCRIPT = """
import sys, time
import optuna


def objective(trial):
    with open("times", "a") as file:
        print(time.time(), file=file)
    return sum(trial.suggest_float(name, -1, 1) ** 2 for name in "xyz")


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(objective, n_trials=int(sys.argv[1]))
"""
SWEEP = "train: train.py:objective\nmetric: {name: loss, mode: min}\nresources: {max_concurrent: 1}\n"


def measure(arguments: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        Path(folder, "sweep.yaml").write_text(SWEEP)
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
        ended_at, times = time.time(), list(map(float, Path(folder, "times").read_text().split()))
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    at = [f"{median(gaps[number - 25 : number + 25]):.1f}" for number in (50, len(gaps) // 2, len(gaps) - 25)]
    return f"{' | '.join(at)} | {times[-1] - times[0]:.1f} | {ended_at - times[0]:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", default="1000")
    trials, hpo = parser.parse_args().trials, ["-m", "hpo", "run", "--output", "runs"]
    arms = {
        "`python train.py`": ["train.py", trials],
        "`hpo run train.py`": [*hpo, "train.py", "--", trials],
        "`train:` in a sweep file": [*hpo, "sweep.yaml", "--set", f"budget.trials={trials}"],
    }
    print("| | ms at trial 50 | Halfway | At the end | All trials, s | Until the exit, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, arguments in arms.items():
        print(f"| {name} | {measure(arguments)} |", flush=True)


if __name__ == "__main__":
    main()
