import random
from dataclasses import replace

import numpy as np
import pytest

from hpo.core.metric import METRICS
from hpo.core.trial import Trial, TrialState
from hpo.search.samplers.observations import gather, shares_ahead
from hpo.search.schedulers.rungs import HALVING_POLICIES, Rungs, Scorer
from tests.support.searching import trained


def ladder_of(trials):
    schedule = HALVING_POLICIES["asha"]
    return Rungs(trials, schedule, Scorer(METRICS["val_accuracy"], schedule.shares), (), timed=False)


def trial(number, epochs, quality):
    return trained(Trial(number, {}, {"epochs": 9}, 0), epochs, quality)


def test_longer_training_is_no_advantage():
    rng = random.Random(0)
    qualities = [rng.choice([0.2, 0.4, 0.5, 0.9]) for _ in range(30)]
    trials = [trial(number, rng.choice([1, 3, 9]), quality) for number, quality in enumerate(qualities)]
    expected = [np.mean([(other > own) + (other == own) / 2 for other in qualities]) for own in qualities]
    assert shares_ahead(ladder_of(trials)) == pytest.approx(expected)


def test_a_broken_trial_is_last_and_an_unscored_one_has_no_rank():
    trials = [replace(trial(0, 3, 0.9), state=TrialState.DIVERGED), trial(1, 1, 0.1), trial(2, 0, 0.5)]
    assert shares_ahead(ladder_of(trials)) == pytest.approx([0.75, 0.25, np.nan], nan_ok=True)


def test_a_long_sweep_is_cut_to_its_best_and_a_sample():
    evidence = gather(ladder_of([trial(n, 1, n / 1000) for n in range(1000)]), np.random.default_rng(0))
    assert len(evidence.trials) == 80
    assert [kept.number for kept in evidence.trials[:40]] == list(range(999, 959, -1))
    assert evidence.shares_ahead[-1] > 0.8
