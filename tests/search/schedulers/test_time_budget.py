"""Trials of a fixed length under a time budget."""

import pytest

from hpo.core.trial import TrialState
from tests.support.searching import bowl, scheduler_for, simulate


def rising(config, epoch):
    return bowl(config) * (1 + epoch / config["epochs"]) / 2


def test_a_better_model_that_is_too_slow_to_finish_still_wins():
    def curve(config, epoch):
        return (0.95 if config["pool"] == "mean" else 0.83) * epoch / (epoch + 0.1)

    scheduler = scheduler_for(budget={"time": 300})
    trials = simulate(scheduler, curve, lambda config: 40 if config["pool"] == "mean" else 1).trials
    winner = scheduler.settings.rank(trials).winner
    assert any(trial.state is TrialState.COMPLETED for trial in trials)
    assert (winner.config["pool"], winner.state) == ("mean", TrialState.PAUSED)
    assert scheduler.metric.score(winner) > 0.9


@pytest.mark.parametrize("slow_seconds", [30, 1000])
def test_a_slow_first_trial_leaves_time_for_others(slow_seconds):
    scheduler = scheduler_for({"pool": {"values": ["cls", "mean"], "start": "cls"}}, budget={"time": 300})
    run = simulate(scheduler, rising, lambda config: slow_seconds if config["pool"] == "cls" else 1)
    assert run.trials[0].config["pool"] == "cls"
    assert run.trials[0].seconds < 100
    assert scheduler.settings.rank(run.trials).winner.state is TrialState.COMPLETED


def test_confirm_takes_no_time_from_the_only_trial_that_can_finish():
    scheduler = scheduler_for(budget={"time": 100}, confirm={"top": 3, "seeds": 3})
    run = simulate(scheduler, rising, lambda config: 5)
    assert scheduler.settings.rank(run.trials).winner.epochs_done == 12
    assert run.seconds < 100.1


@pytest.mark.parametrize("epochs", [12, "auto"])
def test_confirm_fits_inside_a_budget_that_has_room_for_it(epochs):
    scheduler = scheduler_for({"epochs": epochs}, budget={"time": 600}, confirm={"top": 2, "seeds": 2})
    run = simulate(scheduler, lambda config, epoch: bowl(config) * epoch / (epoch + 1), lambda config: 4, workers=2)
    assert scheduler.settings.rank(run.trials).confirmed
    assert run.seconds < 600.1


@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_no_worker_sits_idle_near_the_end(workers, seed):
    scheduler = scheduler_for(budget={"time": 200}, search={"seed": seed})
    assert simulate(scheduler, rising, lambda config: config["depth"], workers=workers).busy > 0.98
