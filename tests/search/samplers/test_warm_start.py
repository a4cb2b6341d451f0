import random
from statistics import fmean

import pytest

from hpo.search.samplers.warm_start import nearest_point, select_warm_start_trials
from hpo.vision.metrics import METRICS
from tests.support.searching import bowl, scheduler_for, search


def trials_from(quality):
    trials = search(scheduler_for(budget={"trials": 40}, search={"seed": 99}), quality)
    return select_warm_start_trials(trials, METRICS["val_accuracy"], ["lr", "dropout", "depth", "pool"])


def regret(warm_start, count):
    sweeps = (
        scheduler_for(warm_start=warm_start, budget={"trials": count}, search={"seed": seed}) for seed in range(5)
    )
    return fmean(0.9 - max(bowl(trial.config) for trial in search(sweep)) for sweep in sweeps)


def test_a_related_sweep_gives_a_head_start():
    related = trials_from(lambda config: bowl({**config, "lr": config["lr"] * 1.3}) / 2)
    assert regret(related, 8) < regret((), 8) / 2


def test_a_misleading_sweep_is_outgrown():
    assert regret(trials_from(lambda config: 1 - bowl(config)), 40) < 0.02


@pytest.mark.parametrize(
    ("name", "entry", "earlier", "expected"),
    [
        ("lr", {"min": 1e-4, "max": 1e-2}, 0.5, 1e-2),
        ("lr", {"min": 1e-4, "max": 1e-2, "log": True}, 0, 1e-4),
        ("dim", [32, 64, 128], 80, 64),
        ("depth", {"min": 2, "max": 8, "q": 3}, 4, 5),
        ("optimizer", {"values": ["adamw", "muon"], "start": "muon"}, "sgd", "muon"),
        ("dropout", {"min": 0, "max": 0.5, "start": 0.2}, None, 0.2),
    ],
)
def test_an_earlier_trial_moves_to_the_nearest_point_of_another_space(name, entry, earlier, expected):
    space = scheduler_for({name: entry}).searcher.space
    assert nearest_point({name: earlier, "gone": 1}, space, random.Random(0)).params[name] == expected
