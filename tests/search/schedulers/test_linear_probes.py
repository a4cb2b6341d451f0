from dataclasses import replace

import pytest

from hpo.core.trial import Trial
from hpo.search.schedulers.decisions import Continue, Start
from tests.support.invented import invented_result
from tests.support.searching import scheduler_for


def probe(scheduler, number, accuracies, epoch_seconds):
    """`accuracies` has the result at each fraction of the training images."""
    epochs = [0, *accuracies]
    history = tuple(
        replace(invented_result(epoch, accuracy, (epoch - earlier) * epoch_seconds), single_pass=True)
        for earlier, (epoch, accuracy) in zip(epochs, accuracies.items(), strict=False)
    )
    config = scheduler.searcher.space.complete({"model": "vit", "epochs": "auto", "depth": number + 1})
    return Trial(number, config, config, seed=0, history=history)


@pytest.mark.parametrize(("epoch_seconds", "continued"), [(300, 1), (30_000, 0)])
def test_a_slow_probe_that_is_ahead_on_equal_images_gets_the_time_if_it_can_come_far_enough(epoch_seconds, continued):
    scheduler = scheduler_for({"epochs": "auto"}, budget={"time": 600})
    quick = probe(scheduler, 0, {0.001: 0.5, 0.002: 0.6, 0.01: 0.8, 0.2: 0.9}, epoch_seconds=40)
    slow = probe(scheduler, 1, {0.001: 0.6, 0.002: 0.7}, epoch_seconds)
    decision = scheduler.decide([quick, slow], seconds_left=400)
    assert isinstance(decision, Continue) and decision.trial == continued


def test_the_listed_points_start_before_any_probe_is_finished():
    scheduler = scheduler_for({"epochs": "auto"}, budget={"time": 600}, search={"points_to_evaluate": [{"depth": 9}]})
    decision = scheduler.decide([probe(scheduler, 0, {0.1: 0.9}, 40)], seconds_left=400)
    assert isinstance(decision, Start) and decision.point.params["depth"] == 9
