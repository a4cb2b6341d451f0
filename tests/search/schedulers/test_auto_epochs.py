import pytest

from hpo.core.trial import TrialState
from tests.support.searching import bowl, scheduler_for, simulate


def auto(seconds, **search):
    return scheduler_for({"epochs": "auto"}, budget={"time": seconds}, search=search)


def saturating(config, epoch):
    return bowl(config) * epoch / (epoch + 1)


def winner_of(scheduler, run):
    return scheduler.settings.rank(run.trials).winner


@pytest.mark.parametrize("workers", [1, 2, 8])
@pytest.mark.parametrize("seconds", [60, 3600])
def test_the_time_goes_to_many_short_trials_and_a_long_leader_with_no_worker_idle(seconds, workers):
    scheduler = auto(seconds)
    run = simulate(scheduler, saturating, lambda config: seconds / 30, workers=workers)
    assert len(run.trials) >= 6 * workers
    assert winner_of(scheduler, run).seconds > 0.45 * seconds
    assert bowl(winner_of(scheduler, run).config) > 0.78
    assert run.busy > 0.98
    assert run.seconds < seconds + 0.1


def test_on_a_large_set_trials_are_compared_within_their_first_epoch():
    run = simulate(auto(120), saturating, lambda config: 600, workers=2)
    assert len(run.trials) > 15
    assert max(trial.epochs_done for trial in run.trials) < 1


@pytest.mark.parametrize(("slow_quality", "slow_half_way", "best_pool"), [(0.95, 0.02, "mean"), (0.85, 1, "cls")])
def test_a_model_that_costs_a_hundred_times_more_wins_only_if_it_is_better_in_the_time(
    slow_quality, slow_half_way, best_pool
):
    """The slow model is a pretrained network in the first case, and merely a larger one in the second."""

    def curve(config, epoch):
        quality, half_way = (slow_quality, slow_half_way) if config["pool"] == "mean" else (0.83, 1)
        return (quality - (0.9 - bowl({**config, "pool": "mean"})) / 10) * epoch / (epoch + half_way)

    for seed in range(3):
        scheduler = auto(300, seed=seed)
        run = simulate(scheduler, curve, lambda config: 100 if config["pool"] == "mean" else 1, workers=2)
        assert winner_of(scheduler, run).config["pool"] == best_pool
        assert winner_of(scheduler, run).seconds > 130


def test_a_trial_that_has_stopped_improving_is_not_extended_and_the_time_goes_to_new_ones():
    def overfitting(config, epoch):
        return bowl(config) * min(epoch, 4) / 4 - 0.001 * epoch

    scheduler = auto(600)
    run = simulate(scheduler, overfitting, lambda config: 4)
    assert winner_of(scheduler, run).state is TrialState.COMPLETED
    assert max(trial.epochs_done for trial in run.trials) < 13
    assert run.seconds > 600 - winner_of(scheduler, run).seconds - 1, "only what is too short for a rival is given back"


def test_a_restart_at_every_job_changes_nothing():
    restarted = simulate(auto(60), saturating, lambda config: config["depth"], restart=lambda: auto(60))
    assert restarted == simulate(auto(60), saturating, lambda config: config["depth"])


def test_a_limit_on_trials_leaves_the_rest_of_the_time_to_the_best():
    scheduler = scheduler_for({"epochs": "auto"}, budget={"time": 100, "trials": 3})
    run = simulate(scheduler, saturating, lambda config: 5)
    assert winner_of(scheduler, run) is max(run.trials, key=lambda trial: bowl(trial.config))
    assert (len(run.trials), winner_of(scheduler, run).seconds > 80) == (3, True)


def test_with_few_trials_the_runner_up_of_the_first_rung_can_still_win():
    def curve(config, epoch):
        return 0.5 + epoch / 1000 if config["pool"] == "cls" else 0.9 * epoch / (epoch + 8)

    points = [{"pool": "cls"}, {"pool": "mean"}, {"pool": "mean", "depth": 1}]
    scheduler = scheduler_for(
        {"epochs": "auto"}, budget={"time": 600, "trials": 3}, search={"points_to_evaluate": points}
    )
    assert winner_of(scheduler, simulate(scheduler, curve, lambda config: 1)).config["pool"] == "mean"
