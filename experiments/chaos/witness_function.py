"""A Ray Tune function that writes down what it trains and reports, apart from any ledger."""

import json
import math
import os
import tempfile
import time
from pathlib import Path

from ray import tune


def train(config):
    """Each checkpoint holds `ballast` bytes, which make it slow enough to be hit while it is written."""
    trial, lr = int(tune.get_context().get_trial_id().rpartition("_")[2]), config["lr"]

    def note(epoch, event):
        with Path(config["evidence"]).open("a") as file:
            file.write(
                json.dumps({"trial": trial, "epoch": epoch, "event": event, "lr": lr, "pid": os.getpid()}) + "\n"
            )

    def ballast(epoch):
        return bytes([epoch]) * config["ballast"]

    done = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = json.loads(Path(folder, "state.json").read_text())
            done = state["epoch"]
            if state["lr"] != lr or Path(folder, "ballast.bin").read_bytes() != ballast(done):
                note(done, "damaged")

    for epoch in range(done + 1, config["epochs"] + 1):
        note(epoch, "begun")
        time.sleep(config["epoch_seconds"])
        accuracy = epoch / (epoch + 1) / (1 + (math.log10(lr) + 2) ** 2)
        note(epoch, "trained")
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "state.json").write_text(json.dumps({"epoch": epoch, "lr": lr}))
            Path(folder, "ballast.bin").write_bytes(ballast(epoch))
            metrics = {"val_accuracy": accuracy, "train_loss": 1 - accuracy}
            try:
                tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
            except SystemExit:  # The trial is paused.
                note(epoch, "reported")
                raise
            note(epoch, "reported")
