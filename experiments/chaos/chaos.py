"""Kills a real sweep at random moments, then counts lost, repeated and duplicated work.

python -m experiments.chaos.chaos [--kills 50] [--seed 0] [--train function|class|objective] [--orders]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import hpo
from experiments.chaos.audit import Audit
from experiments.chaos.orders import Orders
from experiments.chaos.witness_function import accuracy_at
from hpo.storage.ledger import Ledger
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.reporter import ProgressReporter

TRIALS_PER_KILL = 3
TRAINABLES = {"function": "train", "class": "Trainable", "objective": "objective"}
BLOWS = {
    "kill -9 of the driver": lambda pid: os.kill(pid, signal.SIGKILL),
    "kill -9 of the process group": lambda pid: os.killpg(pid, signal.SIGKILL),
    "Ctrl-C": lambda pid: os.killpg(pid, signal.SIGINT),
    "SIGTERM": lambda pid: os.kill(pid, signal.SIGTERM),
}


def sweep_file(home: Path, trials: int, train: str | None) -> Path:
    parameters = {
        "evidence": str(home / "evidence.jsonl"),
        "ballast": 8_000_000,
        "epochs": 9,
        "lr": {"min": 1e-4, "max": 1e-1, "log": True},
    }
    if train:
        parameters["epoch_seconds"] = 0.3
        task = {
            "train": f"{Path(__file__).with_name('witness_function.py')}:{TRAINABLES[train]}",
            "metric": {"name": "val_accuracy", "mode": "max"},
        }
    else:
        parameters |= {
            "model": f"{Path(__file__).with_name('witness.py')}:build",
            "step_seconds": 0.04,
            "snapshot_seconds": 0.1,
            "batch_size": 512,
        }
        task = {"data": {"dataset": "fashion_mnist_sample"}}
    sweep = {**task, "budget": {"trials": trials}} | ({} if train == "objective" else {"parameters": parameters})
    (file := home / "chaos.yaml").write_text(json.dumps(sweep))
    return file


def await_moment(driver: subprocess.Popen, audit: Audit, folder: Path, rng: random.Random) -> str:
    """Left to the clock alone, nearly every kill would land in the start-up."""
    seen = len(audit.entries())
    moment = rng.choices(["start-up", "training", "checkpoint", "upload"], [2, 4, 3, 1])[0]
    while moment != "start-up" and len(audit.entries()) == seen and driver.poll() is None:
        time.sleep(0.02)
    if moment in ("start-up", "training"):
        time.sleep(rng.uniform(0.5, 8) if moment == "start-up" else rng.uniform(0, 1.5))
        return moment
    pattern = f"{folder.name}/trials/*/.*.partial" if moment == "checkpoint" else ".mlflow/artifacts/*/*/checkpoint"
    before, patience = set(folder.parent.glob(pattern)), time.monotonic() + 8
    while time.monotonic() < patience:
        if set(folder.parent.glob(pattern)) - before:
            return moment
        time.sleep(0.001)
    return "training"


def altered_trials(file: Path, folder: Path) -> list[str]:
    """Trains each image trial again without a stop, and names those whose losses differ in any bit."""
    from hpo.devices.setup import set_up_device
    from hpo.training.batch_loader import BatchLoader
    from hpo.training.learner import create_learner, train_epoch, validate
    from hpo.training.model import Model

    plan = make_plan(*read_sweep(file, ()), ProgressReporter())
    factory, altered = plan.task._factory, []
    loader = BatchLoader(factory.images, set_up_device(cpus=1, gpus=0))
    for trial in Ledger(folder).trials:
        config = plan.space.complete(trial.config) | {"step_seconds": 0, "ballast": 0}
        learner, losses = create_learner(Model(factory.card(config), factory.assets, loader, trial.seed)), []
        for _ in trial.history:
            train_loss = train_epoch(learner)
            with learner.predicting():
                losses.append((train_loss, validate(learner)[0].metrics["val_loss"]))
        if losses != [(result.metrics["train_loss"], result.metrics["val_loss"]) for result in trial.history]:
            altered.append(f"trial {trial.number} differs from an uninterrupted run")
    return altered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="of kill -9; a tenth as many signals come on top")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", choices=TRAINABLES, help="sweep a script of this kind in place of images")
    parser.add_argument("--orders", action="store_true", help="add and stop trials just before and after each kill")
    options = parser.parse_args()
    rng, names = random.Random(options.seed), list(BLOWS)
    blows = rng.choices(names[:2], k=options.kills) + [names[2 + i % 2] for i in range(options.kills // 10)]
    rng.shuffle(blows)

    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        audit, folder = Audit(home / "evidence.jsonl"), home / "runs" / "chaos"
        command = [sys.executable, "-m", "hpo", "run", sweep_file(home, 0, options.train), "--output", folder.parent]
        landed, stop_seconds, trials = Counter[str](), [], TRIALS_PER_KILL * options.kills
        snapshots, orders = set(), Orders(folder, rng)
        os.environ["CHAOS_EVIDENCE"] = str(audit.evidence)
        while blows:
            sweep_file(home, trials, options.train)
            driver = subprocess.Popen(
                command, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            )
            moment = await_moment(driver, audit, folder, rng)
            if driver.poll() is not None:
                assert driver.returncode == 0, driver.communicate()[1].decode()
                trials += TRIALS_PER_KILL * len(blows)  # It finished before the blow, so it needs more to do.
                continue
            family, struck = psutil.Process(driver.pid).children(recursive=True), time.monotonic()
            if options.orders:
                orders.give_one()
                time.sleep(rng.uniform(0, 0.3))  # The driver may or may not have got to it.
            BLOWS[blow := blows.pop()](driver.pid)
            if driver.wait() == 130:
                stop_seconds.append(time.monotonic() - struck)
            for process in psutil.wait_procs(family, timeout=2)[1]:  # Ray's agents would linger for a minute.
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if options.orders:
                orders.give_one()
            audit.note_stop(folder)
            snapshots |= set(folder.glob("trials/*/snapshot-*"))
            landed[moment if "-9" in blow else blow] += 1
            print(
                f"{len(blows):3} to go: {blow} during {moment}, exit {driver.returncode}", file=sys.stderr, flush=True
            )

        subprocess.run(command, check=True, capture_output=True)
        sweep, trials = hpo.open_sweep(folder), trials + len(orders.added)
        if options.train == "objective":
            faults = audit.objective_faults(folder, lambda lr: accuracy_at(lr, 100))
        else:
            faults = audit.faults(folder)
        if options.orders:
            faults["orders not carried out once"] = orders.faults()
            print(f"Orders: {len(orders.added)} to add a trial, and {len(orders.stopped)} to stop one.")
        if not options.train:
            faults["altered"] = altered_trials(home / "chaos.yaml", folder)
            print(f"Resumed from inside an epoch: {len(snapshots)} times.")
        print(f"Stops: {dict(landed)}. The slowest stop on a signal took {max(stop_seconds, default=0):.1f} s.")
        print(
            f"{sweep.state}: {len(sweep.trials)} of {trials} trials, {sum(len(t.history) for t in sweep.trials)} epochs"
        )
        for kind, found in faults.items():
            print(f"{kind}: {len(found)}", *found, sep="\n  ")
        sys.exit(any(faults.values()) or len(sweep.trials) != trials)


if __name__ == "__main__":
    main()
