"""Optuna objectives and class trainables as users write them. The variable JOURNAL names a file for their notes."""

import copy
import json
import math
import os
import pickle
from pathlib import Path

import optuna
from ray import tune

SPACE = {"optim": {"lr": tune.loguniform(1e-4, 1), "name": tune.choice(["sgd", "adam"])}, "widths": [8, 4]}


def note(*facts):
    journal = Path(os.environ["JOURNAL"])
    with journal.open("a") as file:
        file.write(json.dumps(facts) + "\n")
    switch = journal.with_name("kill")
    if switch.exists() and json.loads(switch.read_text()) == list(facts[:2]):
        switch.unlink()
        raise GeneratorExit  # Like a kill of the sweep, nothing catches this.


def conditional(trial):
    x = trial.suggest_float("x", -10, 10)
    note(trial.number, "x", x)
    shape = trial.suggest_categorical("shape", [(1, 2), abs])
    offset = trial.suggest_int("offset", 0, 8, step=2) if shape is abs else sum(shape)
    note(trial.number, "all", trial.params)
    trial.set_user_attr("square", x * x)
    return (x - 2) ** 2 + offset


def pruning(trial):
    """Its reports are in other units than its value, and look better than any value."""
    x = trial.suggest_float("x", 0, 1)
    for step in range(0, 50, 10):
        trial.report(x - 100, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x


def two_values(t):
    x = t.suggest_float("x", 0, 1)
    return x, (x - 0.5) ** 2


def constrained(trial):
    x = trial.suggest_float("x", 0, 1)
    trial.set_constraint("least", 0.5 - x)
    return x


def failing_in_a_region(trial):
    x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
    value = math.inf if x > 0.4 else (x - 0.2) ** 2 + (y - 0.5) ** 2
    return value if len(trial.study.directions) == 1 else (value, y)


def nested(config):
    return {"loss": math.log10(config["optim"]["lr"]) ** 2, "config": json.dumps(config)}


class Counting(tune.Trainable):
    def setup(self, config):
        self.steps, self.number = 0, int(self.trial_id.rpartition("_")[2])

    def step(self):
        assert self.steps == self.iteration
        self.steps += 1
        note(self.number, self.steps)
        return {"loss": (math.log10(self.config["lr"]) + 2) ** 2 + 1 / self.steps}

    def cleanup(self):
        note(self.number, "cleanup")


class Resuming(Counting):
    def save_checkpoint(self, checkpoint_dir):
        return {"steps": self.steps}

    def load_checkpoint(self, checkpoint):
        self.steps = checkpoint["steps"]


def unruly(trial):
    """It does what Optuna allows, and few expect."""
    x = trial.suggest_float("x", 0, 1)
    trial.report(math.inf, 0)
    trial.study.stop()
    return x + sum(each.params["x"] - x for each in (copy.deepcopy(trial), pickle.loads(pickle.dumps(trial))))
