from statistics import median

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import RandomSampler
from optuna.trial import TrialState

from hpo.core.errors import InputError
from tests.support.searching import bowl, scheduler_for, search

HERE = "tests.search.samplers.test_ask_tell"
SEEN = []


class Recording(RandomSampler):
    def before_trial(self, study, trial):
        SEEN[:] = [study.direction.name, study.get_trials(states=[TrialState.COMPLETE])]


def fixed_seed():
    return RandomSampler(seed=1)


def not_a_sampler():
    return "tpe"


class Raising(RandomSampler):
    def sample_independent(self, *arguments):
        raise KeyError("oops")


def test_a_users_sampler_sees_the_real_parameters_and_the_results_so_far():
    scheduler = scheduler_for(budget={"trials": 16}, search={"sampler": f"{HERE}:Recording"})
    trials, (direction, told) = search(scheduler), SEEN
    assert (direction, len(told)) == ("MAXIMIZE", 15)
    assert told[0].distributions == {
        "lr": FloatDistribution(1e-5, 1e-1, log=True),
        "dropout": FloatDistribution(0, 0.5),
        "depth": IntDistribution(1, 10),
        "pool": CategoricalDistribution(["cls", "mean"]),
    }
    epochs = []
    for seen, trial in zip(told, trials, strict=False):
        assert seen.params.items() <= trial.params.items()
        epochs.append([result.metrics["val_accuracy"] for result in trial.history].index(seen.value) + 1)
    assert min(epochs) == 1 < max(epochs)


@pytest.mark.parametrize("sampler", ["cmaes", "qmc", "nsga2", f"{HERE}:fixed_seed"])
def test_a_restart_changes_nothing(sampler):
    def fresh():
        parameters = {"lr": {"min": 1e-5, "max": 1e-1, "log": True, "start": 1e-2}}
        return scheduler_for(parameters, budget={"trials": 14}, search={"sampler": sampler}, constraints="depth < 8")

    assert search(fresh(), restart=fresh) == search(fresh())


@pytest.mark.parametrize("sampler", ["cmaes", "nsga2"])
def test_an_evolutionary_sampler_moves_towards_the_optimum(sampler):
    def regrets(seed):
        parameters = {"epochs": 1, "pool": "mean", "depth": 2}
        trials = search(scheduler_for(parameters, budget={"trials": 60}, search={"sampler": sampler, "seed": seed}))
        return [0.9 - bowl(trial.config) for trial in trials]

    runs = [regrets(seed) for seed in range(3)]
    assert median(r for run in runs for r in run[-15:]) < median(r for run in runs for r in run[:10]) / 2


def test_qmc_covers_a_range_evenly():
    parameters = {"epochs": 1, "pool": "mean", "depth": 2, "lr": 1e-3}
    trials = search(scheduler_for(parameters, budget={"trials": 17}, search={"sampler": "qmc"}))
    assert sorted(int(32 * trial.params["dropout"]) for trial in trials[1:]) == list(range(16))


def test_a_sampler_in_a_file_gets_the_sweeps_seed(tmp_path):
    (tmp_path / "own.py").write_text("from optuna.samplers import *\ndef make(seed):\n    return RandomSampler(seed)\n")

    def first(sampler, seed):
        return scheduler_for(search={"sampler": sampler, "seed": seed}).decide([]).point

    assert first(f"{tmp_path}/own.py:make", 3) == first("optuna.samplers:RandomSampler", 3)
    assert first(f"{tmp_path}/own.py:make", 4) != first("optuna.samplers:RandomSampler", 3)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"search": {"sampler": f"{HERE}:not_a_sampler"}}, "search.sampler: .*returned str. It must return an optuna"),
        ({"search": {"sampler": f"{HERE}:Raising"}}, "search.sampler: .*failed with KeyError: 'oops'"),
        ({"search": {"sampler": "optuna.samplers:TPESamplr"}}, "search.sampler: .*no function 'TPESamplr'"),
        ({"search": {"sampler": "own.py"}}, "does not name a function"),
        ({"search": {"sampler": "cmaes"}, "metric": ["val_loss", "flops"]}, "CMA-ES has one objective"),
    ],
)
def test_a_bad_sampler_names_its_key_and_the_cause(sections, message):
    with pytest.raises(InputError, match=message):
        scheduler_for(**sections).decide([])
