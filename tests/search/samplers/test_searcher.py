import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
import pytest

from hpo.core.trial import Trial, TrialState
from tests.support.searching import bowl, scheduler_for, search


def test_the_model_gets_twice_as_close_as_random_draws():
    def regret(sampler, seed):
        trials = search(scheduler_for(budget={"trials": 30}, search={"sampler": sampler, "seed": seed}))
        return 0.9 - max(bowl(trial.config) for trial in trials)

    assert median(regret("auto", seed) for seed in range(16)) < median(regret("random", seed) for seed in range(16)) / 2


def test_it_learns_to_avoid_what_diverges():
    trials = search(scheduler_for(budget={"trials": 60}), lambda config: None if config["lr"] > 1e-3 else bowl(config))
    assert np.mean([trial.state is TrialState.DIVERGED for trial in trials[20:]]) < 0.4


@pytest.mark.parametrize("sampler", ["auto", "tpe", "gp", "cmaes", "qmc", "nsga2", "random"])
def test_proposals_obey_cases_rules_and_constraints(sampler):
    parameters = {
        "optimizer": ["adamw", "sgd"],
        "lr": {"cases": [{"when": 'optimizer == "sgd"', "min": 0.01, "max": 0.5}, {"min": 1e-4, "max": 1e-3}]},
        "momentum": {"min": 0.8, "max": 0.99},
        "dim": [30, 64, 48],
        "heads": [3, 4],
    }
    count = {"gp": 8, "cmaes": 14}.get(sampler, 24)  # These two take a second for a proposal here.
    scheduler = scheduler_for(
        parameters, budget={"trials": count}, search={"sampler": sampler}, constraints="depth < 4"
    )
    trials = search(scheduler)
    assert len(trials) == count
    for params in (trial.params for trial in trials):
        assert (params["optimizer"] == "sgd") == (params["lr"] >= 0.01) == ("momentum" in params)
        assert params["dim"] % params["heads"] == 0
        assert params["depth"] < 4


@pytest.mark.parametrize("sampler", ["auto", "tpe", "qmc", "random", "grid", "optuna.samplers:BruteForceSampler"])
def test_a_small_space_is_tried_once_and_the_search_ends(sampler):
    trials = search(scheduler_for({"lr": 1e-3, "dropout": 0}, budget={"trials": 99}, search={"sampler": sampler}))
    tried = sorted((trial.params["depth"], trial.params["pool"]) for trial in trials)
    assert tried == [(depth, pool) for depth in range(1, 11) for pool in ("cls", "mean")]


def test_a_step_that_does_not_end_in_decimals_still_reaches_the_upper_bound():
    trials = search(scheduler_for({"label_smoothing": {"min": 0, "max": 1, "q": 1 / 3}}, budget={"trials": 20}))
    assert max(trial.params["label_smoothing"] for trial in trials[:10]) == pytest.approx(1)


def test_a_space_of_constants_is_one_trial():
    assert len(search(scheduler_for({"lr": 1e-3, "dropout": 0, "depth": 2, "pool": "cls"}))) == 1


def test_start_values_come_first():
    assert scheduler_for({"lr": {"min": 1e-4, "max": 1, "start": 0.3}}).decide([]).point.params["lr"] == 0.3


def test_many_workers_get_distinct_points_before_any_result():
    scheduler, trials = scheduler_for(budget={"trials": 50}), []
    while decision := scheduler.decide(trials):
        trials.append(Trial(len(trials), decision.point.params, decision.point.config, 0, TrialState.RUNNING))
    assert len({str(trial.params) for trial in trials}) == 50


def test_the_default_sampler_does_not_load_torch():
    script = (
        "import sys; from tests.support.searching import search, scheduler_for;"
        "search(scheduler_for(budget={'trials': 9})); print({'scipy.stats', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.stdout.strip() == "set()", done.stderr


@pytest.mark.parametrize("sampler", ["auto", "cmaes"])
def test_points_to_evaluate_come_first_and_once_however_often_the_sweep_restarts(sampler):
    def scheduler():
        points = [{"depth": 3, "lr": "1e-3"}, {"depth": 99}, {"momentum": 0.5}, {"pool": "mean", "dropout": 0}]
        depth = {"min": 1, "max": 10, "start": 7}
        return scheduler_for(
            {"depth": depth}, budget={"trials": 5}, search={"sampler": sampler, "points_to_evaluate": points}
        )

    first, second, *others = (trial.params for trial in search(scheduler(), restart=scheduler))
    assert first.items() >= {"depth": 3, "lr": 0.001}.items()
    assert second.items() >= {"depth": 7, "pool": "mean", "dropout": 0.0}.items()
    assert len(others) == 3 and all(params["dropout"] > 0 and params["lr"] != 0.001 for params in others)
