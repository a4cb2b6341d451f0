"""A challenger beside a finished probe."""

from dataclasses import replace

import pytest

from hpo.core.trial import Timings, Trial, TrialState
from hpo.search.schedulers.decisions import Continue, Evaluate, Start
from tests.support.invented import invented_result
from tests.support.searching import scheduler_for

MODES = {"val_accuracy": "max", "val_loss": "min"}


@pytest.fixture(params=MODES)
def scheduler(request):
    metric = {"name": request.param, "mode": MODES[request.param]}
    return scheduler_for({"epochs": "auto"}, metric=metric, budget={"time": 600, "trials": 2})


def probe_and_challenger(scheduler, probed, curve, **probe_metrics):
    """The probe took 100 s. `curve` has the challenger's accuracy after 16 s, 32 s and so on."""

    def trial(number, *history, **fields):
        config = scheduler.searcher.space.complete({"model": "vit", "epochs": "auto", "depth": number + 1})
        return Trial(number, config, config, seed=0, history=history, **fields)

    fitted = invented_result(1, probed, 100)
    fitted = replace(fitted, single_pass=True, metrics={**fitted.metrics, **probe_metrics})
    results = (invented_result(2**n / 5, accuracy, 8 * max(2, 2**n)) for n, accuracy in enumerate(curve))
    return [trial(0, fitted, state=TrialState.COMPLETED), trial(1, *results)]


@pytest.mark.parametrize(
    ("probed", "curve", "seconds_left", "goes_on"),
    [
        (0.88, [0.37], 100, True),
        (0.72, [0.23, 0.54], 10, False),
        (0.72, [0.23, 0.54], 100, True),
        (0.72, [0.40, 0.44], 300, False),
        (0.95, [0.65, 0.75], 60, False),
        (0.95, [0.65, 0.75], 3000, True),
    ],
    ids=["one poor result", "short of time", "rising fast", "levelling off", "behind a good probe", "with hours left"],
)
def test_a_challenger_goes_on_only_while_it_could_catch_up(scheduler, probed, curve, seconds_left, goes_on):
    decision = scheduler.decide(probe_and_challenger(scheduler, probed, curve), seconds_left=seconds_left)
    assert (type(decision), decision.trial) == ((Continue, 1) if goes_on else (Evaluate, 0))


@pytest.mark.parametrize(("cv_accuracy", "kind"), [(0.997, Evaluate), (0.98, Continue)])
def test_the_search_ends_once_a_probe_leaves_nothing_to_gain(scheduler, cv_accuracy, kind):
    trials = probe_and_challenger(scheduler, 0.98, [0.97], cv_accuracy=cv_accuracy)
    assert type(scheduler.decide(trials, seconds_left=3000)) is kind


@pytest.mark.parametrize(("seconds_left", "kind"), [(90, Evaluate), (110, Start)])
def test_the_last_of_the_time_is_given_back_unless_a_new_trial_could_have_as_long_as_the_leader(seconds_left, kind):
    scheduler = scheduler_for({"epochs": "auto"}, budget={"time": 600})
    assert type(scheduler.decide(probe_and_challenger(scheduler, 0.95, [0.5, 0.5]), seconds_left=seconds_left)) is kind


def test_listed_points_start_first_and_get_a_longer_first_job():
    listed, sampled = (
        scheduler_for({"epochs": "auto"}, budget={"time": 240}, search={"points_to_evaluate": points})
        for points in ([{"depth": 9}], [])
    )
    decision = listed.decide(probe_and_challenger(listed, 0.5, [0.6]), seconds_left=100)
    assert (decision.point.params["depth"], round(decision.until_seconds)) == (9, 9)
    assert sampled.decide([], seconds_left=240).until_seconds == 4


def test_a_probe_whose_head_was_slow_to_fit_keeps_no_other_trial_from_starting():
    scheduler = scheduler_for({"epochs": "auto"}, budget={"time": 600}, search={"points_to_evaluate": [{"depth": 9}]})
    probe = replace(probe_and_challenger(scheduler, 0.9, [])[0], timings=Timings(validation=85))
    assert scheduler.decide([probe], seconds_left=140).point.params["depth"] == 9
