"""The script that hpo replaces: Ray Tune with actor reuse, OptunaSearch, ASHA and the MLflow callback.

The benchmarks start it as `python -m experiments.speed.stock TASK.json`. Each result is appended to `results.jsonl`.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ray import tune

from hpo.engine.cluster import private_ray
from hpo.tracking.client import QUIET

WORKERS = 2


def train_vit(config: dict, arrays: dict, weights: str) -> None:
    import torch

    from experiments.speed import peers
    from hpo.devices.setup import has_bf16

    torch.set_num_threads(1)
    _, side, _, channels = arrays["train_pixels"].shape
    bf16 = has_bf16(torch.device("cpu"))  # Where the hardware has it, bf16 with plain attention is timm's fastest.
    model = peers.model_for(config, image_size=side, channels=channels, classes=10, fused=not bf16)
    loader = peers.batches(peers.normalised(arrays, "train"), config["batch_size"], shuffle=True)
    val, epochs = peers.batches(peers.normalised(arrays, "val"), 256), config["epochs"]
    optimizer = peers.adamw(model, config["lr"], config["weight_decay"])
    schedule = peers.warm_cosine(optimizer, epochs * len(loader))
    best = 0.0
    for epoch in range(1, epochs + 1):
        loss = peers.train_epoch(model, loader, optimizer, schedule, bf16=bf16)
        accuracy = peers.accuracy(model, val, bf16=bf16)
        if accuracy > best:
            best = accuracy
            torch.save(model.state_dict(), Path(weights) / f"{tune.get_context().get_trial_id()}-{epoch}.pt")
        tune.report({"epoch": epoch, "train_loss": loss, "val_accuracy": accuracy})


def do_nothing(config: dict, arrays: dict, weights: str) -> None:
    tune.report({"epoch": 1, "train_loss": config["lr"], "val_accuracy": config["lr"]})


class Results(tune.Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_trial_result(self, iteration, trials, trial, result, **info) -> None:
        line = {"at": time.time(), "trial": trial.trial_id, **trial.config}
        line |= {name: result[name] for name in ("epoch", "val_accuracy")}
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)


def distribution(entry: object) -> object:
    if isinstance(entry, list):
        return tune.choice(entry)
    if not isinstance(entry, dict):
        return entry
    if isinstance(entry["min"], int):
        return tune.randint(entry["min"], entry["max"] + 1)
    return (tune.loguniform if entry.get("log") else tune.uniform)(entry["min"], entry["max"])


def main(task_file: Path) -> None:
    os.environ.update(QUIET, RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="off")
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    task, home = json.loads(task_file.read_text()), task_file.parent
    arrays = dict(np.load(task["arrays"])) if "arrays" in task else {}
    trainable = tune.with_parameters(train_vit if arrays else do_nothing, arrays=arrays, weights=str(home))
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, private_ray(Path(scratch)):
        tune.Tuner(
            tune.with_resources(trainable, {"CPU": 1}),
            param_space={name: distribution(entry) for name, entry in task["parameters"].items()},
            tune_config=tune.TuneConfig(
                metric="val_accuracy",
                mode="max",
                search_alg=OptunaSearch(seed=task["seed"]),
                scheduler=ASHAScheduler(max_t=task["parameters"]["epochs"], **task.get("asha", {})),
                num_samples=task["trials"],
                time_budget_s=task.get("seconds"),
                max_concurrent_trials=WORKERS,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=str(home),
                verbose=0,
                callbacks=[
                    Results(home / "results.jsonl"),
                    MLflowLoggerCallback(f"sqlite:///{home}/mlflow.db", experiment_name="stock"),
                ],
            ),
        ).fit()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
