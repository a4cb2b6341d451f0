from statistics import fmean

import pytest

from hpo.core.trial import Trial, TrialState
from tests.support.searching import bowl, completed, scheduler_for, search, trained


@pytest.mark.parametrize("stopping", ["auto", "asha", "none"])
@pytest.mark.parametrize("count", [1, 2, 7, 24])
def test_the_best_trial_is_trained_in_full(stopping, count):
    trials = search(scheduler_for(budget={"trials": count}, search={"early_stopping": stopping}))
    assert len(trials) == count
    assert max(trials, key=lambda trial: bowl(trial.config)).state is TrialState.COMPLETED


def test_early_stopping_spares_most_epochs_and_bounds_the_paused():
    trials = search(scheduler_for(budget={"trials": 60}, search={"max_paused": 5}))
    assert sum(trial.epochs_done for trial in trials) < 60 * 12 / 3
    assert 0 < sum(trial.state is TrialState.PAUSED for trial in trials) <= 5


@pytest.mark.parametrize("sampler", ["auto", "tpe"])
@pytest.mark.parametrize("budget", [{"trials": 20}, {"time": 70}])
def test_a_restart_at_every_job_changes_nothing(sampler, budget):
    def fresh():
        return scheduler_for(budget=budget, search={"sampler": sampler})

    assert search(fresh(), restart=fresh) == search(fresh())


def test_timings_do_not_matter_without_a_time_budget():
    even = search(scheduler_for(budget={"trials": 24}))
    uneven = search(scheduler_for(budget={"trials": 24}), seconds=lambda config: config["depth"])
    assert [(t.config, t.epochs_done) for t in even] == [(t.config, t.epochs_done) for t in uneven]


@pytest.mark.parametrize("limit", [130, 200, 400])
def test_a_time_budget_is_used_and_ends_with_a_winner(limit):
    scheduler = scheduler_for(budget={"time": limit})
    trials = search(scheduler, seconds=lambda config: config["depth"])
    assert scheduler.settings.rank(trials).winner.epochs_done > 8
    assert 0.95 * limit < sum(trial.seconds for trial in trials) < limit + 0.1


def test_a_time_budget_favours_the_quick_among_equals():
    def mean_depth(budget):
        sweeps = (scheduler_for(budget={"trials": 30, **budget}, search={"seed": seed}) for seed in range(4))
        trials = (t for sweep in sweeps for t in search(sweep, seconds=lambda config: config["depth"]))
        return fmean(trial.config["depth"] for trial in trials for _ in trial.history)

    assert mean_depth({"time": "1d"}) < 0.8 * mean_depth({})


def test_a_target_ends_the_sweep_with_its_achiever_completed():
    trials = search(scheduler_for(budget={"trials": 500, "target": 0.85}))
    assert len(trials) < 40
    assert [trial for trial in trials if trial.history[-1].metrics["val_accuracy"] >= 0.85] == [
        max(completed(trials), key=lambda trial: bowl(trial.config))
    ]


def test_a_target_out_of_reach_changes_nothing():
    assert search(scheduler_for(budget={"trials": 12, "target": 0.99})) == search(scheduler_for(budget={"trials": 12}))


def test_a_target_for_a_loss_is_reached_from_above():
    trials = search(scheduler_for(metric="val_loss", budget={"trials": 500, "target": 0.15}))
    assert len(trials) < 40
    assert min(trial.history[-1].metrics["val_loss"] for trial in completed(trials)) <= 0.15


def test_a_pareto_search_completes_a_spread_of_sizes_and_still_stops_early():
    names = ["val_accuracy", "num_parameters"]
    scheduler = scheduler_for(metric=names, budget={"trials": 60})
    trials = search(scheduler, lambda config: bowl(config) - 0.4 + 0.04 * config["depth"])
    sizes = [trial.measurements["num_parameters"] for trial in scheduler.settings.rank(trials).front]
    assert len(sizes) >= 4
    assert sizes[0] >= 9
    assert sizes[-1] == 1
    assert sum(trial.epochs_done for trial in trials) < 60 * 12 / 2


def test_eviction_never_stops_the_trial_with_the_best_score():
    scheduler = scheduler_for(budget={"trials": 30}, search={"max_paused": 3})
    config = {"epochs": 12, "depth": 1}
    qualities_and_epochs = [(0.99, 5), *((0.5 + 0.01 * n, 1) for n in range(4)), (0.4, 2), (0.45, 2), (0.3, 2)]
    trials = [trained(Trial(n, {}, config, 0), epochs, q) for n, (q, epochs) in enumerate(qualities_and_epochs)]
    evicted = [trial.number for trial in scheduler.evictions(trials)]
    assert len(evicted) == 5
    assert 0 not in evicted
