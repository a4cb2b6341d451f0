"""Trials have one order."""

import random
from dataclasses import replace

import pytest

from hpo.core.metric import Metric
from hpo.core.ranking import Ranking, best_so_far
from hpo.core.trial import TrialState
from hpo.search.rungs import RungCache, Rungs, TimeHalvingPolicy
from tests.support.invented import invented_result, invented_trial

METRICS = Metric("val_accuracy", maximize=True), Metric("val_loss", maximize=False)


def random_trial(number, rng):
    """Its scores are close to the others' and often tied, with every kind of result that an image sweep has."""
    is_probe = rng.random() < 0.4
    history = tuple(
        replace(
            invented_result(epoch, rng.randint(88, 93) / 100),
            single_pass=is_probe,
            sample_size=rng.choice([None, 40, 2000]),
            margin=rng.choice([0, 0, 0.015, 0.03, -0.16]),
        )
        for epoch in range(1, rng.randint(2, 4))
    )
    state = rng.choice([TrialState.COMPLETED, TrialState.PAUSED, TrialState.PAUSED, TrialState.DIVERGED])
    return replace(invented_trial(number, {}, 0, history=history), state=state)


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
def test_adding_or_removing_a_loser_changes_neither_the_winner_nor_the_order_of_the_rest(metric):
    for seed in range(300):
        rng = random.Random(seed)
        trials = [random_trial(number, rng) for number in range(rng.randint(2, 7))]
        everyone = Ranking(trials, [metric], unfinished_can_win=True)
        for loser in (trial for trial in trials if trial is not everyone.winner):
            fewer = Ranking([trial for trial in trials if trial is not loser], [metric], unfinished_can_win=True)
            assert fewer.winner is everyone.winner
            assert fewer.leaderboard == [trial for trial in everyone.leaderboard if trial is not loser]
        losses = [metric.trial_loss(trial) for trial in everyone.leaderboard]
        assert losses == sorted(losses)


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
@pytest.mark.parametrize(("margin", "winner"), [(0, 1), (0.03, 0)])
def test_the_leaderboard_the_scheduler_and_the_record_of_improvements_count_a_margin_alike(metric, margin, winner):
    results = replace(invented_result(1, 0.90), margin=margin), invented_result(1, 0.91)
    trials = [invented_trial(number, {}, 0, history=(result,)) for number, result in enumerate(results)]
    percentiles = Rungs(trials, RungCache(TimeHalvingPolicy(), [metric])).percentiles()
    assert Ranking(trials, [metric], unfinished_can_win=True).winner.number == winner
    assert (
        min(percentiles, key=percentiles.get)
        == best_so_far(Ranking(trials, [metric], unfinished_can_win=True))[-1].trial
        == winner
    )


def test_a_margin_does_not_reach_a_target():
    trial = invented_trial(0, {}, 0, history=(replace(invented_result(1, 0.90), margin=0.03),))
    assert [METRICS[0].reaches(trial, target) for target in (0.90, 0.91)] == [True, False]
