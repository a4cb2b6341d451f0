"""What follows a pilot: a probe at 56 px whose features took 20 s."""

from dataclasses import replace

import pytest

from hpo.core.trial import Timings, Trial, TrialState
from hpo.search.schedulers.decisions import Continue, Evaluate, Start
from tests.support.invented import invented_result
from tests.support.searching import scheduler_for

PILOT = {"lr": 1e-3, "dropout": 0.0, "depth": 1, "pool": "cls", "image_size": 56}
CHALLENGER = PILOT | {"depth": 2}


def scheduler(trials=3):
    sections = {"budget": {"time": 240, "trials": trials}, "search": {"points_to_evaluate": [PILOT, CHALLENGER]}}
    made = scheduler_for({"epochs": "auto", "image_size": [56, 112, 140, 168]}, **sections)
    made.chance = 0.25
    return made


def trial(number, params, accuracy, seconds, **fields):
    config = scheduler().searcher.space.complete({"model": "vit", "epochs": "auto", **params})
    result = replace(invented_result(1, accuracy, seconds), single_pass="timings" in fields)
    return Trial(number, params, config, seed=0, history=(result,), **fields)


def pilot(accuracy):
    return trial(0, PILOT, accuracy, 20, state=TrialState.COMPLETED, timings=Timings(features=20))


@pytest.mark.parametrize(("seconds_left", "size"), [(150, 168), (140, 140), (100, 112), (60, 56)])
def test_a_good_probe_is_repeated_at_once_at_the_largest_size_that_fits(seconds_left, size):
    decision = scheduler().decide([pilot(0.85)], seconds_left=seconds_left)
    assert decision.point.config["image_size"] == size
    assert (decision.point.params["depth"], decision.until_seconds is None) == ((1, True) if size > 56 else (2, False))


def test_after_a_poor_probe_the_challenger_is_tried_first():
    assert scheduler().decide([pilot(0.56)], seconds_left=181).point.params.items() >= CHALLENGER.items()


@pytest.mark.parametrize(
    ("accuracy", "kind"),
    [(0.45, Continue), (0.36, Start), (0.28, Start)],
    ids=["promising", "able to pass only the pilot", "near chance"],
)
def test_the_larger_probe_gets_the_time_if_no_challenger_can_catch_up(accuracy, kind):
    decision = scheduler().decide([pilot(0.56), trial(1, CHALLENGER, accuracy, 16)], seconds_left=140)
    assert type(decision) is kind
    assert kind is Continue or decision.point.params == PILOT | {"image_size": 140}


@pytest.mark.parametrize(("accuracy", "kind"), [(0.85, Evaluate), (0.56, Start)])
def test_with_less_time_left_than_the_probe_took_only_a_poor_one_is_challenged(accuracy, kind):
    assert type(scheduler().decide([pilot(accuracy)], seconds_left=15)) is kind


def test_it_keeps_to_the_limit_on_trials():
    trials = [pilot(0.85), trial(1, CHALLENGER, 0.3, 16)]
    assert type(scheduler(trials=2).decide(trials, seconds_left=200)) is Evaluate


def test_no_second_worker_starts_a_size_in_between():
    running = replace(trial(1, PILOT | {"image_size": 168}, 0.5, 5), state=TrialState.RUNNING)
    assert (
        scheduler(9).decide([pilot(0.85), running], seconds_left=170, workers=2).point.params.items()
        >= CHALLENGER.items()
    )


def test_no_sampled_trial_takes_the_time_of_a_probe_that_is_unfinished():
    trials = [replace(pilot(0.85), state=TrialState.PAUSED), trial(1, CHALLENGER, 0.3, 16)]
    assert scheduler().decide(trials, seconds_left=200).trial == 0
