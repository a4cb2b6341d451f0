"""A Tune function, a class trainable and an Optuna objective that write down what they do, apart from any ledger."""

import json
import math
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import optuna
from ray import tune


def write_note(evidence, trial, lr, epoch, event):
    with Path(evidence).open("a") as file:
        file.write(json.dumps({"trial": trial, "epoch": epoch, "event": event, "lr": lr, "pid": os.getpid()}) + "\n")


def accuracy_at(lr, epoch):
    return epoch / (epoch + 1) / (1 + (math.log10(lr) + 2) ** 2)


def train(config):
    """Each checkpoint holds `ballast` bytes, which make it slow enough to be hit while it is written."""
    trial, lr = int(tune.get_context().get_trial_id().rpartition("_")[2]), config["lr"]

    note = partial(write_note, config["evidence"], trial, lr)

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
        accuracy = accuracy_at(lr, epoch)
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


class Trainable(tune.Trainable):
    def setup(self, config):
        self.epoch = 0
        self.note = partial(write_note, config["evidence"], int(self.trial_id.rpartition("_")[2]), config["lr"])

    def step(self):
        if self.epoch:
            self.note(self.epoch, "reported")
        self.epoch += 1
        self.note(self.epoch, "begun")
        time.sleep(self.config["epoch_seconds"])
        accuracy = accuracy_at(self.config["lr"], self.epoch)
        self.note(self.epoch, "trained")
        return {"val_accuracy": accuracy, "train_loss": 1 - accuracy}

    def save_checkpoint(self, checkpoint_dir):
        return {"epoch": self.epoch, "lr": self.config["lr"], "ballast": bytes([self.epoch]) * self.config["ballast"]}

    def load_checkpoint(self, checkpoint):
        self.epoch = checkpoint["epoch"]
        if checkpoint != self.save_checkpoint(None) or self.epoch != self.iteration:
            self.note(self.epoch, "damaged")


def objective(trial):
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    note = partial(write_note, os.environ["CHAOS_EVIDENCE"], trial.number, lr)
    for epoch in range(1, 6):
        note(epoch, "begun")
        time.sleep(0.15)
        trial.report(accuracy_at(lr, epoch), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy_at(lr, 100)
