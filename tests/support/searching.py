"""The search on its own: a formula stands in for training."""

import math
from dataclasses import replace

from hpo.config.building import build_space
from hpo.core.trial import Trial, TrialState
from hpo.models.architectures import declarations_of
from hpo.search.schedulers.scheduler import Continue, Scheduler, Start
from hpo.sweep.plan import read_sweep
from hpo.vision.schema import parameter_schema
from tests.support.invented import invented_result

PARAMETERS = {
    "model": "vit",
    "epochs": 12,
    "lr": {"min": 1e-5, "max": 1e-1, "log": True},
    "dropout": {"min": 0, "max": 0.5},
    "depth": {"min": 1, "max": 10},
    "pool": ["cls", "mean"],
}


def scheduler_for(parameters=None, warm_start=(), **sections):
    sweep = {"name": "formula", "data": {"path": "."}, "parameters": PARAMETERS | (parameters or {}), **sections}
    document, settings = read_sweep(sweep, ())
    schema = parameter_schema(document, settings, describe=declarations_of, image_size=28, measure=lambda *_: 1)
    space = build_space(document, settings, schema)
    return Scheduler(settings, space, warm_start)


def bowl(config):
    """0.9 at lr 1e-3 and dropout 0.1, with mean pooling."""
    miss = (math.log10(config["lr"]) + 3) ** 2 / 20 + (config["dropout"] - 0.1) ** 2
    return 0.9 - miss - 0.03 * (config["pool"] == "cls")


def trained(trial, epochs, quality, seconds=1.0):
    """Its accuracy climbs to `quality` at its last epoch."""
    scores = (quality * (1 + epoch / trial.epochs) / 2 for epoch in range(1, epochs + 1))
    history = tuple(invented_result(n + 1, s, seconds) for n, s in enumerate(scores))
    return replace(
        trial, history=history, target_epoch=epochs, measurements={"num_parameters": trial.config.get("depth")}
    ).paused_or_completed()


def search(scheduler, quality=bowl, *, seconds=lambda config: 1.0, restart=None):
    """Runs it to its end with one worker. A quality of None diverges. `restart` gives a new strategy for each job."""
    trials, limit = [], scheduler.settings.budget.time
    while True:
        scheduler = restart() if restart else scheduler
        for trial in scheduler.evictions(trials):
            trials[trial.number] = replace(trial, state=TrialState.STOPPED)
        decision = scheduler.decide(trials, seconds_left=limit and limit - sum(trial.seconds for trial in trials))
        if not isinstance(decision, Start | Continue):
            return trials
        if isinstance(decision, Start):
            trials.append(Trial(len(trials), decision.point.params, decision.point.config, seed=0))
        trial = trials[decision.trial if isinstance(decision, Continue) else -1]
        if (reached := quality(trial.config)) is None:
            trials[trial.number] = replace(trial, state=TrialState.DIVERGED)
            continue
        until, pace = decision.until_epoch, seconds(trial.config)
        if decision.seconds is not None:
            until = min(until, trial.epochs_done + max(1, math.ceil(decision.seconds / pace)))
        trials[trial.number] = replace(trained(trial, until, reached, pace), target_epoch=decision.until_epoch)


def completed(trials):
    return [trial for trial in trials if trial.state is TrialState.COMPLETED]
