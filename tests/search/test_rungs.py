import random
from dataclasses import replace

import numpy as np
import pytest

from hpo.core.trial import Trial, TrialState
from hpo.search.rungs import HALVING_POLICIES, RungCache, Rungs, percentiles_of
from hpo.vision.metrics import METRICS
from tests.support.invented import invented_result, invented_trial
from tests.support.searching import trained


def percentiles(trials):
    return Rungs(trials, RungCache(HALVING_POLICIES["asha"], [METRICS["val_accuracy"]])).percentiles()


def trial(number, epochs, quality):
    return trained(Trial(number, {}, {"epochs": 9}, 0), epochs, quality)


def test_longer_training_is_no_advantage():
    rng = random.Random(0)
    qualities = [rng.choice([0.2, 0.4, 0.5, 0.9]) for _ in range(30)]
    trials = [trial(number, rng.choice([1, 3, 9]), quality) for number, quality in enumerate(qualities)]
    expected = [np.mean([(other > own) + (other == own) / 2 for other in qualities]) for own in qualities]
    assert percentiles(trials) == pytest.approx(dict(enumerate(expected)))


def test_a_broken_trial_is_last_and_an_unscored_one_has_no_rank():
    trials = [replace(trial(0, 3, 0.9), state=TrialState.DIVERGED), trial(1, 1, 0.1), trial(2, 0, 0.5)]
    assert percentiles(trials) == {0: 0.75, 1: 0.25}


@pytest.mark.parametrize("metric", ["val_accuracy", "val_loss"])
def test_a_brief_trial_that_started_best_ranks_first(metric):
    trials = [invented_trial(0, {}, 0.7), invented_trial(1, {}, 0.9, epochs_done=1), invented_trial(2, {}, 0.8)]
    assert METRICS["val_accuracy"].score(trials[1]) < METRICS["val_accuracy"].score(trials[0])
    assert percentiles_of(trials, METRICS[metric]) == pytest.approx({0: 5 / 6, 1: 1 / 6, 2: 3 / 6})


def test_a_late_bloomer_overtakes_only_those_that_went_on_with_it():
    late = invented_trial(0, {}, 0.6)
    late = replace(late, history=(*late.history[:8], invented_result(9, 0.99)))
    found = percentiles_of(
        [late, invented_trial(1, {}, 0.7), invented_trial(2, {}, 0.8, epochs_done=1)], METRICS["val_accuracy"]
    )
    assert sorted(found, key=found.get) == [2, 0, 1]


def test_divergence_ranks_last_and_a_crash_says_nothing():
    trials = [
        invented_trial(0, {}, 0.9, 2, state=TrialState.DIVERGED),
        invented_trial(1, {}, 0.9, 2, state=TrialState.FAILED),
        invented_trial(2, {}, 0.1),
        invented_trial(3, {}, 0.1),
    ]
    assert percentiles_of(trials, METRICS["val_accuracy"]) == pytest.approx({0: 5 / 6, 2: 2 / 6, 3: 2 / 6})
