"""Replays the scheduler of `epochs: auto` over the recorded trials of the starter, with each rule switched off in turn.

    python -m experiments.search.replay_starter [RECORDS.jsonl] [--tables TABLE...]

It prints the winner's test accuracy on each set of images, as the mean over several budgets up to the recorded one.
`record_starter.py` makes the records, and README.md here has the method.
"""

import argparse
import json
import math
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median

import numpy as np

from experiments.search.replaying.ours import Ours
from experiments.search.replaying.simulation import simulate
from experiments.search.replaying.table import read_table
from hpo.config.building import build_space
from hpo.config.document import document_of
from hpo.config.settings import parse_settings
from hpo.core.auto_epochs import next_result_seconds
from hpo.core.hyperparameter import Hyperparameter, declare
from hpo.core.job import Deadline
from hpo.core.task import ParameterSchema
from hpo.core.trial import Result, Timings, Trial
from hpo.search.policy import SchedulerPolicy
from hpo.search.schedulers.decisions import Continue, Start
from hpo.search.schedulers.scheduler import create_scheduler
from hpo.training.hyperparameters import TRAINING
from hpo.training.planner import Policy

START_UP_SECONDS = 25
FRACTIONS_OF_THE_BUDGET = (0.6, 0.7, 0.8, 0.9, 1.0)
TRAININGS, TRAINING_SECONDS = (0.5, 2, 6), 100
RULES_OFF = {
    "All rules": {},
    "No trial is dropped as out of reach": {"drops_trials_out_of_reach": False},
    "No longer first job for listed points": {"listed_job_factor": 0},
    "No time kept for the leaders": {"leaders_fraction": 0},
    "No comparison of slow trials by epochs": {"slow_epoch_ratio": math.inf},
}
FIXED_EPOCH_RULES_OFF = {
    "All rules": {},
    "No limit on a first job": {"first_job_fraction": math.inf},
    "No limit on the time kept for the leader": {"finishing_fraction": 1},
    "No safety margin": {"safety_margin": 1},
}


def value_at(recorded, name, seconds):
    """Interpolated on a logarithmic scale of time. A curve stays flat beyond its ends."""
    points = [point for point in recorded["curve"] if name in point]
    return float(np.interp(math.log(seconds), [math.log(p["seconds"]) for p in points], [p[name] for p in points]))


def scheduler_for(record, seconds, policy):
    listed = [{"candidate": number} for number in range(len(record["trials"]))]
    document = document_of(
        {
            "name": "replay",
            "train": "records:trial",
            "metric": {"name": record["metric"], "mode": "min" if record["metric"] == "val_loss" else "max"},
            "budget": {"time": seconds, "trials": len(listed)},
            "search": {"sampler": "random", "points_to_evaluate": listed},
            "parameters": {"epochs": "auto", "candidate": list(range(len(listed)))},
        }
    )
    settings = parse_settings(document)
    space = build_space(
        document, settings, ParameterSchema(declare(TRAINING["epochs"], Hyperparameter("candidate", int, 0)))
    )
    return create_scheduler(settings, space, policy=policy)


def run_job(trial, recorded, metric, until_seconds, seconds_left):
    """The trial after a job that ends at `until_seconds` of training or in time for its test, and the job's seconds."""
    curve, is_first, trained = recorded["curve"], not trial.history, trial.training_seconds
    validation = curve[0]["validation"] if is_first else median(point["validation"] for point in curve)
    overhead = recorded["set_up"] + is_first * recorded["first_job"] + validation
    end = max(until_seconds, min(curve[0]["seconds"], Policy().longest_extension * until_seconds))
    if recorded["is_probe"]:
        factor = Policy().later_probe_factor if trial.number else Policy().first_probe_factor
        end = math.inf if curve[-1]["seconds"] - end <= factor * (seconds_left - overhead - end + trained) else end
    elif is_first:
        end = max(end, Policy().training_per_first_validation * validation)
    else:
        shortest = Policy().training_per_validation * validation
        end = max(end, trained + shortest)
        end = end if trained + seconds_left - overhead - end >= shortest else math.inf
    end = min(end, trained + seconds_left - overhead, curve[-1]["seconds"] if recorded["is_probe"] else math.inf)
    if end <= trained:
        return replace(trial, timings=replace(trial.timings, step=math.inf)), recorded["set_up"]
    milestones = [point["seconds"] for point in curve if recorded["is_probe"] and trained < point["seconds"] < end]
    due = next_result_seconds(trained)
    while not recorded["is_probe"] and due < end:
        if due - max([trained, *milestones]) >= Policy().training_per_validation * validation:
            milestones.append(due)
        due = next_result_seconds(due)
    for seconds in (*milestones, end):
        scores = {name: value_at(recorded, name, seconds) for name in (metric, "val_accuracy")}
        epoch, spent = seconds * curve[-1]["epoch"] / curve[-1]["seconds"], seconds - trial.training_seconds
        result = Result(epoch, scores, spent + validation, 0, None, None, validation, recorded["is_probe"])
        trial = replace(trial, history=(*trial.history, result))
    trial = replace(trial, done=recorded["is_probe"] and end == curve[-1]["seconds"])
    return trial.paused_or_completed(), end - trained + overhead


def replay(record, budget, policy):
    """The test accuracy of the sweep's winner."""
    scheduler, trials, now = scheduler_for(record, budget, policy), [], START_UP_SECONDS
    while isinstance(decision := scheduler.decide(trials, seconds_left=budget - now), Start | Continue):
        if isinstance(decision, Start):
            trials.append(Trial(len(trials), decision.point.params, decision.point.config, seed=0))
        trial = trials[decision.trial if isinstance(decision, Continue) else -1]
        recorded, leader = record["trials"][trial.params["candidate"]], scheduler.settings.rank(trials).leader
        test = max(0, recorded["test"] - Deadline(0, budget).test_allowance)
        timings = Timings(recorded["step"], recorded["curve"][-1]["validation"], test)
        trial = replace(trial, timings=timings, target_epoch=math.inf, target_seconds=decision.until_seconds)
        seconds_left = budget - now - max(test, leader.timings.test if leader else 0)
        trials[trial.number], spent = run_job(trial, recorded, record["metric"], decision.until_seconds, seconds_left)
        now += spent
    winner, metric = scheduler.settings.rank(trials).winner, scheduler.metric
    history = winner.history[: winner.history.index(metric.best_result(winner.history)) + 1]
    return test_accuracy(record["trials"][winner.params["candidate"]], sum(each.training_seconds for each in history))


def test_accuracy(recorded, seconds):
    """Early results were not tested. They are taken to differ from their validation as the first tested one did."""
    first = next(point for point in recorded["curve"] if "test_accuracy" in point)
    shortfall = first["val_accuracy"] - value_at(recorded, "val_accuracy", min(seconds, first["seconds"]))
    return value_at(recorded, "test_accuracy", seconds) - shortfall


def best_alone(record, budget):
    """What the best trial would reach if it had been known in advance."""
    costs = ((each, each["test"] + each["curve"][0]["validation"]) for each in record["trials"])
    return max(test_accuracy(each, max(1, budget - START_UP_SECONDS - cost)) for each, cost in costs)


def mean_accuracies(records, run):
    return [fmean(run(record, each * record["seconds"]) for each in FRACTIONS_OF_THE_BUDGET) for record in records]


def without_probes(records):
    """The sets that still have two trials to compare. The halving alone then decides."""
    reduced = ({**each, "trials": [trial for trial in each["trials"] if not trial["is_probe"]]} for each in records)
    return [each for each in reduced if len(each["trials"]) > 1]


def print_table(records):
    rows = {"The best trial, known in advance": mean_accuracies(records, best_alone)}
    for name, changes in RULES_OFF.items():
        rows[name] = mean_accuracies(records, partial(replay, policy=SchedulerPolicy(**changes)))
    print("| |", " | ".join(record["images"] for record in records), "| Mean |\n|---|" + "--:|" * (len(records) + 1))
    for name, accuracies in rows.items():
        print(f"| {name} |", " | ".join(f"{100 * each:.1f}" for each in (*accuracies, fmean(accuracies))), "|")


def print_ranks(tables, rules_off, *, auto_epochs, seeds=20):
    """Sweeps of many sampled trials, which the starter's few cannot show. Lower is better."""

    def share_ahead(table, trainings, seed, policy):
        table, seconds = replace(table, costs=table.costs * TRAINING_SECONDS), trainings * TRAINING_SECONDS
        options = {"workers": 1, "time": seconds, "search": {"sampler": "random"}, "policy": policy}
        search = Ours(table, seed, len(table.costs), auto_epochs=auto_epochs, **options)
        simulate(table, search, 1, budget=seconds)
        best = min(search.scheduler.metric.trial_loss(trial) for trial in search.trials)
        return (table.bests < best).mean()

    print("| |", " | ".join(f"{each} trainings" for each in TRAININGS), "|\n|---|" + "--:|" * len(TRAININGS))
    for name, changes in rules_off.items():
        runs = list(product(tables, range(seeds)))
        shares = (
            fmean(share_ahead(t, each, seed, SchedulerPolicy(**changes)) for t, seed in runs) for each in TRAININGS
        )
        print(f"| {name} |", " | ".join(f"{share:.1%}" for share in shares), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, nargs="?", default=Path(__file__).with_name("starter_curves.jsonl"))
    parser.add_argument("--tables", type=Path, nargs="+", help="replays these tables of `replay.py` instead")
    options = parser.parse_args()
    if options.tables:
        tables = [read_table(path, 50) for path in options.tables]
        print_ranks(tables, RULES_OFF, auto_epochs=True)
        print("\nWith a fixed number of epochs:\n")
        print_ranks(tables, FIXED_EPOCH_RULES_OFF, auto_epochs=False)
        return
    records = list(map(json.loads, options.records.read_text().splitlines()))
    print_table(records)
    print("\nWithout the probes:\n")
    print_table(without_probes(records))


if __name__ == "__main__":
    main()
