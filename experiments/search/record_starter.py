"""Records the learning curves and the costs of the trials that the starter lists for a set of images.

    python -m experiments.search.record_starter RECORDS.jsonl --images FOLDER --minutes 3

Each trial is trained alone and without Ray, for as long as a sweep of that time could train it. A line for the set is
appended to RECORDS.jsonl, which `replay_starter.py` reads.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

from hpo.config.building import listed_points
from hpo.devices.setup import set_up_device
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.training.batch_loader import BatchLoader
from hpo.training.evaluation import compute_outputs, evaluation_order
from hpo.training.learner import create_learner, epochs_done, validate
from hpo.training.model import Model
from hpo.workflows.starter import sweep_file_for

SCORED_IMAGES = 500
FIRST_SECONDS, FEWEST_STEPS, FIRST_TESTED_SECONDS = 2, 8, 24
HOPELESS_ERROR_RATIO = 3
"""A recording ends after half a minute if its error is ten points more than this many times the best so far."""
UNAVAILABLE_SECONDS = 60
"""Of a sweep's time, at least this much goes to its start, its other trials and its test."""


def is_enough(images, outputs):
    return images >= SCORED_IMAGES


def timed(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def record_trial(factory, loader, config, metric, longest_seconds, best_accuracy):
    """Times are steps times the median step, so that other work on the machine hardly changes them."""
    model, set_up_seconds = timed(lambda: Model(factory.card(config), factory.assets, loader, seed=0))
    learner = create_learner(model)
    _, first_job_seconds = timed(lambda: list(learner.set_up()))
    test_rows = evaluation_order(loader, "test", shuffle=True)
    steps, points, due = [], [], FIRST_SECONDS
    while True:
        steps.append(timed(learner.advance)[1])
        seconds = len(steps) * statistics.median(steps)
        is_last = seconds >= longest_seconds or learner.step in learner.milestones[-1:]
        is_due = learner.step in learner.milestones if learner.milestones else seconds >= due
        if not is_last and not (is_due and (learner.milestones or len(steps) >= FEWEST_STEPS)):
            continue
        due, began = 2 * seconds, time.perf_counter()
        learner.fit()
        with learner.predicting():
            scores = validate(learner, is_enough, shuffle=True)[0].metrics
            point = {"epoch": epochs_done(learner), "seconds": seconds, "validation": time.perf_counter() - began}
            point |= {name: scores[name] for name in (metric, "val_accuracy")}
            if is_last or learner.milestones or seconds >= FIRST_TESTED_SECONDS:
                test, spent = timed(
                    lambda: compute_outputs(model, learner.inputs, test_rows, model.dtype, is_enough).score()
                )
                point["test_accuracy"] = test.metrics["accuracy"]
        points.append({name: round(value, 4) for name, value in point.items()})
        is_hopeless = seconds > 30 and 1 - point["val_accuracy"] > HOPELESS_ERROR_RATIO * (1 - best_accuracy) + 0.1
        if is_last or (is_hopeless and not learner.milestones):
            break
    tested = len(loader.images.splits["test"])
    costs = {
        "set_up": set_up_seconds,
        "first_job": first_job_seconds,
        "step": statistics.median(steps),
        "test": learner.inputs.estimate_frozen_seconds("test", tested) or spent * tested / test.samples,
    }
    return {"is_probe": bool(learner.milestones), **{k: round(v, 3) for k, v in costs.items()}, "curve": points}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as output:
        file, _ = sweep_file_for(options.images, output, [f"budget.time={options.minutes}m"], ProgressReporter())
        plan = make_plan(*read_sweep(file, ()), ProgressReporter(), output)
    plan.task.prepare(print)
    factory, metric, seconds = plan.task._factory, plan.settings.objectives[0].name, 60 * options.minutes
    loader = BatchLoader(factory.images, set_up_device(torch.get_num_threads(), 0))
    record = {"images": options.images.name, "seconds": seconds, "metric": metric, "trials": []}
    for given, point in zip(
        plan.settings.search.points_to_evaluate, listed_points(plan.space, plan.settings), strict=True
    ):
        best = max((trial["curve"][-1]["val_accuracy"] for trial in record["trials"]), default=0)
        trial = record_trial(factory, loader, point.config, metric, seconds - UNAVAILABLE_SECONDS, best)
        record["trials"].append({"point": given, **trial})
        print(given, trial["curve"][-1], flush=True)
    with options.records.open("a") as file:
        print(json.dumps(record), file=file)


if __name__ == "__main__":
    main()
