"""Trials with invented learning curves, for cases that real training would take too long to produce."""

import math
import random

from hpo.core.trial import Result, Trial, TrialState


def invented_result(epoch, accuracy, seconds=1.0, finished_at=0.0):
    return Result(
        epoch, {"train_loss": 1 - accuracy, "val_loss": 1 - accuracy, "val_accuracy": accuracy}, seconds, finished_at
    )


def invented_trial(number, params, quality, epochs_done=9, **fields):
    """Its accuracy climbs towards `quality` over 9 epochs, so that a brief trial scores far below it."""
    history = []
    for epoch in range(1, epochs_done + 1):
        score = quality * epoch / (epoch + 1)
        history.append(invented_result(epoch, score, seconds=2, finished_at=1e9 + 20 * number + epoch))
    state = TrialState.COMPLETED if epochs_done == 9 else TrialState.STOPPED
    fields = {"state": state, "history": tuple(history), "measurements": {"num_parameters": 1000}, **fields}
    return Trial(number, params, {"model": "vit", "epochs": 9, **params}, seed=number, **fields)


def invented_search(count, quality, *, epochs_done=lambda params: 9, seed=0):
    """Random draws of lr (1e-4 to 1e-2), dropout (0 to 0.3) and optimizer, scored by `quality` and a little noise."""
    rng = random.Random(seed)
    trials = []
    for number in range(count):
        params = {
            "lr": 10 ** rng.uniform(-4, -2),
            "dropout": rng.uniform(0, 0.3),
            "optimizer": rng.choice(["adamw", "sgd"]),
        }
        trials.append(invented_trial(number, params, quality(params) + rng.gauss(0, 0.01), epochs_done(params)))
    return trials


def likes_high_lr(params):
    return 1 + 0.1 * math.log10(params["lr"])
