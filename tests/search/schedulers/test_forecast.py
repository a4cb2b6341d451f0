from dataclasses import replace

import pytest

from hpo.core.trial import Trial, TrialState
from hpo.search.schedulers.decisions import Continue, Evaluate
from tests.support.invented import invented_result
from tests.support.searching import scheduler_for

LISTED = {"lr": 1e-3, "dropout": 0.0, "depth": 9, "pool": "cls"}
MODES = {"val_accuracy": "max", "val_loss": "min"}


@pytest.fixture(params=MODES)
def scheduler(request):
    sections = {"budget": {"time": 600, "trials": 2}, "search": {"points_to_evaluate": [LISTED]}}
    return scheduler_for({"epochs": "auto"}, metric={"name": request.param, "mode": MODES[request.param]}, **sections)


def probe_and_trained(scheduler, probed, trained, *, probe_epoch=0.05, trained_seconds=8, results=2):
    def trial(number, depth, *history):
        config = scheduler.searcher.space.complete({**LISTED, "model": "vit", "epochs": "auto", "depth": depth})
        return Trial(number, config, config, seed=0, history=history)

    probe = trial(0, 1, replace(invented_result(probe_epoch, probed, 100 * probe_epoch), single_pass=True))
    epochs = [trained_seconds / 80 * (index + 1) / results for index in range(results)]
    return [
        replace(probe, state=TrialState.COMPLETED) if probe_epoch == 1 else probe,
        trial(1, 9, *(invented_result(epoch, trained, trained_seconds / results) for epoch in epochs)),
    ]


@pytest.mark.parametrize(
    ("probed", "trained", "seconds_left", "continued"),
    [(0.4, 0.1, 300, 1), (0.4, 0.1, 20, 0)],
    ids=["training overtakes a poor probe", "unless time is short"],
)
def test_the_time_goes_to_the_best_forecast(scheduler, probed, trained, seconds_left, continued):
    decision = scheduler.decide(probe_and_trained(scheduler, probed, trained), seconds_left=seconds_left)
    assert isinstance(decision, Continue) and decision.trial == continued


@pytest.mark.parametrize(("results", "continued"), [(2, 1), (3, 0)])
def test_a_curve_that_stays_flat_loses_the_benefit_of_the_doubt(scheduler, results, continued):
    assert (
        scheduler.decide(probe_and_trained(scheduler, 0.4, 0.1, results=results), seconds_left=300).trial == continued
    )


@pytest.mark.parametrize(("first", "continued"), [(0.21, 1), (0.02, 0)], ids=["steepening", "flattening"])
def test_a_curve_that_is_taking_off_is_not_held_to_its_pace_so_far(scheduler, first, continued):
    probe, trained = probe_and_trained(scheduler, 0.45, 0, probe_epoch=0.07)
    curve = (0.07, first, 4), (0.14, 0.22, 4), (0.31, 0.39, 12)
    trained = replace(trained, history=tuple(invented_result(*point) for point in curve))
    assert scheduler.decide([probe, trained], seconds_left=100).trial == continued


@pytest.mark.parametrize(("seconds_left", "kind", "trial"), [(140, Evaluate, 0), (3000, Continue, 1)])
def test_a_trial_that_cannot_catch_up_waits_for_a_larger_budget(scheduler, seconds_left, kind, trial):
    trials = probe_and_trained(scheduler, 0.94, 0.82, probe_epoch=1, trained_seconds=32)
    decision = scheduler.decide(trials, seconds_left=seconds_left)
    assert (type(decision), decision.trial) == (kind, trial)


@pytest.mark.parametrize(("cv_accuracy", "kind"), [(0.997, Evaluate), (0.98, Continue)])
def test_the_search_ends_once_a_probe_leaves_nothing_to_gain(scheduler, cv_accuracy, kind):
    probe, trained = probe_and_trained(scheduler, 0.98, 0.97, probe_epoch=1)
    (result,) = probe.history
    probe = replace(probe, history=(replace(result, metrics={**result.metrics, "cv_accuracy": cv_accuracy}),))
    assert type(scheduler.decide([probe, trained], seconds_left=3000)) is kind
