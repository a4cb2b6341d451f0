"""The search on its own: a formula stands in for training."""

import math
from dataclasses import replace
from types import SimpleNamespace

from hpo.config.building import build_space
from hpo.core.auto_epochs import has_plateaued, next_result_seconds
from hpo.core.trial import Trial, TrialState
from hpo.models.architectures import declarations_of
from hpo.search.schedulers.decisions import Continue, Start
from hpo.search.schedulers.scheduler import create_scheduler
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
    return create_scheduler(settings, space, warm_start)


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
    """Runs it to its end with one worker. A quality of None diverges. `restart` gives a new scheduler for each job."""

    def curve(config, epoch):
        best = quality(config)
        return best and best * (1 + epoch / config["epochs"]) / 2

    return simulate(scheduler, curve, seconds, restart=restart).trials


def simulate(scheduler, curve, epoch_seconds, *, workers=1, restart=None):
    """Runs a search to its end on a simulated clock. `curve(config, epoch)` is the accuracy, or None to diverge.

    Returns the `trials`, the `seconds` that passed, and `busy`: the fraction of the workers' time that trained.
    """
    trials, limit, now, jobs = [], scheduler.settings.budget.time, 0.0, {}
    while True:
        scheduler = restart() if restart else scheduler
        for trial in scheduler.evictions(trials):
            trials[trial.number] = replace(trial, state=TrialState.STOPPED)
        left = limit and limit - now
        decision = scheduler.decide(trials, seconds_left=left, workers=workers) if len(jobs) < workers else None
        if isinstance(decision, Start):
            point = decision.point
            trials.append(Trial(len(trials), point.params, point.config, seed=0, replica_of=decision.replica_of))
        if isinstance(decision, Start | Continue):
            trial = trials[decision.trial if isinstance(decision, Continue) else -1]
            targets = {"target_epoch": decision.until_epoch, "target_seconds": decision.until_seconds}
            trial = trials[trial.number] = replace(trial, state=TrialState.RUNNING, **targets)
            longest = min(left or math.inf, decision.pause_after or math.inf)
            after = _after_job(trial, longest, curve, epoch_seconds(trial.config), scheduler.metric)
            jobs[trial.number] = now + after.seconds - trial.seconds, after
        elif jobs:
            now, trial = jobs.pop(min(jobs, key=lambda number: jobs[number][0]))
            trials[trial.number] = trial
        else:
            busy = sum(trial.seconds for trial in trials) / workers / (limit or now or 1)
            return SimpleNamespace(trials=trials, seconds=now, busy=busy)


def _after_job(trial, longest, curve, pace, metric):
    """Steps take 0.01 s or more, and validation takes no time."""
    ends_at = min(trial.seconds + longest, trial.target_seconds or math.inf, trial.target_epoch * pace)
    ends_at = max(ends_at, trial.seconds + 0.01)
    while trial.seconds < ends_at - 1e-9 and not trial.done:
        due = next_result_seconds(trial.seconds) if trial.has_auto_epochs else (trial.epochs_done // 1 + 1) * pace
        reached = min(due, ends_at)
        epoch = round(reached / pace, 6)
        if (accuracy := curve(trial.config, epoch)) is None:
            return replace(trial, state=TrialState.DIVERGED)
        history = (*trial.history, invented_result(epoch, accuracy, reached - trial.seconds + 1e-10))
        trial = replace(trial, history=history, done=trial.has_auto_epochs and has_plateaued(history, metric))
    return replace(trial, measurements={"num_parameters": trial.config.get("depth")}).paused_or_completed()


def completed(trials):
    return [trial for trial in trials if trial.state is TrialState.COMPLETED]
