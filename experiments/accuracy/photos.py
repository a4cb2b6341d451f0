"""Test accuracy in a given time: `hpo run FOLDER --time T` against a short script, fastai and AutoGluon.

    python -m experiments.accuracy.photos RESULTS.jsonl --images FOLDER... --arms ARM... --python PYTHON

FOLDER has `train` and `test`, each with a folder for each class. One that `sets.py` has made gets its set's time, and
any other needs --minutes. PYTHON is that of an environment which has the peer.
Each finished run is appended to RESULTS.jsonl and is not run again. Without --images, the script only reports what
that file holds. The weights must be in the Hugging Face cache. README.md here has the method.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean

import hpo
from experiments.accuracy.sets import SETS
from hpo.models.backbones.catalogue import MOBILENET_LARGE, VIT_TINY

RESNET, DINOV2 = "timm/resnet18.a1_in1k", "hf/facebook/dinov2-small"
PEERS = {
    "script": ("script", DINOV2),
    "fastai-resnet": ("fastai", RESNET),
    "fastai-dinov2": ("fastai", DINOV2),
    "fastai-dinov2-lr-find": ("fastai-lr-find", DINOV2),
    "fastai-vit-tiny": ("fastai", VIT_TINY),
    "fastai-mobilenet": ("fastai", MOBILENET_LARGE),
    "autogluon": ("autogluon", RESNET),
}
ARMS = ("hpo", "hpo-limited", *PEERS)
LIMITS = ("--max-size", "15MB", "--max-latency", "20ms")


def processor() -> str:
    """A VM gives several generations one name, and those with bf16 train far faster."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    return re.findall(r"model name\s*: (.*)", cpuinfo)[0] + (" with bf16" if "avx512_bf16" in cpuinfo else "")


def stolen_core_seconds() -> float:
    """The time so far, for each core, in which the host of this VM ran something else."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def timed(command: list, home: Path) -> tuple[str, float]:
    """Runs a command with no network and with empty caches, but for the weights. Returns its output and its seconds."""
    environment = {**os.environ, "HPO_CACHE": str(home / "cache"), "HPO_OUTPUT": str(home), "HF_HUB_OFFLINE": "1"}
    began = time.monotonic()
    done = subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout, time.monotonic() - began


def measure(arm: str, images: Path, minutes: float, seed: int, python: str, home: Path) -> dict:
    if arm in PEERS:
        peer, backbone = PEERS[arm]
        script, arguments = Path(__file__).with_name("photo_peers.py"), [images, backbone, 60 * minutes, seed]
        if peer != "autogluon":
            arguments.append(timed([python, script, f"{peer}-plan", *arguments], home)[0].splitlines()[-1])
        output, seconds = timed([python, script, peer.removesuffix("-lr-find"), *arguments], home)
        return {"seconds": round(seconds), **json.loads(output.splitlines()[-1])}

    seeds = ["--set", f"search.seed={seed}", "--set", f"data.seed={seed}"]
    options = ["--time", f"{minutes}m", *seeds, *(LIMITS if arm == "hpo-limited" else ())]
    output, seconds = timed([sys.executable, "-m", "hpo", "run", images, *options], home)
    print(output, file=sys.stderr)
    sweep = hpo.open_sweep(home / images.name)
    winner = {name: sweep.best.params.get(name) for name in ("model", "image_size", "freeze")}
    test = sweep.snapshot.trials[sweep.best.number].test
    scores = {f"test_{name}": test.metrics[name] for name in ("accuracy", "balanced_accuracy")}
    about = {"test_is_whole": not test.cut_short, "metric": sweep.metric, "trials": len(sweep.trials)}
    if arm == "hpo-limited":  # The file that is shipped counts. Writing and testing it comes after the budget.
        output, export_seconds = timed([sys.executable, "-m", "hpo", "export", images.name, home / "model"], home)
        print(output, file=sys.stderr)
        described = json.loads((home / "model/model.json").read_text())
        about |= described["footprint"] | {
            "export_seconds": round(export_seconds),
            "fp32_accuracy": scores["test_accuracy"],
        }
        scores = {name: described["training"]["test"]["metrics"][name.removeprefix("test_")] for name in scores}
    return {"seconds": round(seconds), **scores, **about, **winner}


def report(runs: list[dict]) -> None:
    groups = defaultdict(list)
    for run in runs:
        groups[run["cpu"], run["images"], run["minutes"], run["arm"]].append(run)
    print("| CPU | Images | Minutes | Arm | Test accuracy | By seed | Balanced | Seconds |")
    print("|---|---|--:|---|--:|---|--:|--:|")
    for (cpu, images, minutes, arm), group in sorted(groups.items()):
        scores, seconds = [100 * run["test_accuracy"] for run in group], fmean(run["seconds"] for run in group)
        by_seed = ", ".join(f"{score:.1f}" for score in scores)
        balanced = [100 * run["test_balanced_accuracy"] for run in group if "test_balanced_accuracy" in run]
        cells = f"{fmean(scores):.1f}% | {by_seed} | {f'{fmean(balanced):.1f}%' if balanced else ''} | {seconds:.0f}"
        print(f"| {cpu} | {images} | {minutes:g} | {arm} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--images", type=Path, nargs="+", default=[])
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["hpo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the sweeps, which are otherwise deleted")
    options = parser.parse_args()

    runs = list(map(json.loads, options.results.read_text().splitlines())) if options.results.exists() else []
    for seed, images, arm in product(options.seeds, options.images, options.arms):
        minutes, stolen = options.minutes or float(SETS[images.name].minutes), stolen_core_seconds()
        key = {"images": images.name, "minutes": minutes, "arm": arm, "seed": seed, "cpu": processor()}
        if any(key.items() <= run.items() for run in runs):
            continue
        with tempfile.TemporaryDirectory() as home:
            run = measure(arm, images.absolute(), minutes, seed, options.python, Path(home))
            if options.keep and arm not in PEERS:
                shutil.move(Path(home, images.name), options.keep / f"{images.name}-{arm}-{minutes:g}m-{seed}")
        runs.append(key | run | {"stolen_seconds": round(stolen_core_seconds() - stolen)})
        with options.results.open("a") as file:
            print(json.dumps(runs[-1]), file=file)
    report(runs)


if __name__ == "__main__":
    main()
