import math
from dataclasses import replace

import optuna

from hpo.results.report.importance import effects
from hpo.search.rungs import percentiles_of
from hpo.vision.metrics import METRICS
from tests.support.invented import invented_search, invented_trial, likes_high_lr

ACCURACY = METRICS["val_accuracy"]


def significant_effects(trials, varied=("lr", "dropout", "optimizer")):
    return {
        e.parameter: e.explained for e in effects(trials, percentiles_of(trials, ACCURACY), varied) if e.significant
    }


def test_a_parameter_that_only_decides_how_long_trials_ran_has_no_importance():
    trials = invented_search(60, likes_high_lr, epochs_done=lambda params: 1 if params["dropout"] > 0.15 else 9)
    found = significant_effects(trials)
    assert list(found) == ["lr"]
    assert found["lr"] > 0.9


def test_a_peak_inside_the_range_and_a_choice_are_both_found():
    def quality(params):
        return 0.8 - 0.2 * (math.log10(params["lr"]) + 3) ** 2 + 0.05 * (params["optimizer"] == "sgd")

    assert list(significant_effects(invented_search(60, quality))) == ["lr", "optimizer"]


def test_noise_rarely_passes_for_an_effect():
    alarms = sum(bool(significant_effects(invented_search(20, lambda params: 0.8, seed=seed))) for seed in range(200))
    assert alarms <= 16  # 5% would be 10.


def test_a_useless_parameter_that_the_sampler_settled_on_gets_no_credit():
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(lambda t: 0.9 - abs(t.suggest_float("lr", 0, 1) - 0.9) + 0 * t.suggest_float("idle", 0, 1), 80)
    found = significant_effects([invented_trial(t.number, t.params, t.value) for t in study.trials], ["lr", "idle"])
    assert found["lr"] > 10 * found.get("idle", 0)


def test_a_parameter_of_one_optimizer_is_not_credited_with_that_optimizers_merit():
    trials = [
        replace(t, params={**t.params, "momentum": t.number % 7}) if t.params["optimizer"] == "sgd" else t
        for t in invented_search(60, lambda params: 0.7 + 0.1 * (params["optimizer"] == "sgd"))
    ]
    assert list(significant_effects(trials, ["momentum", "optimizer", "never_drawn"])) == ["optimizer"]
