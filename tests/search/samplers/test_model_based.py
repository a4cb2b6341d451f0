import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import TPESampler

from hpo.core.trial import Trial
from tests.support.searching import bowl, scheduler_for, search, trained


@pytest.fixture
def asks(monkeypatch):
    """Each study that Optuna's TPE was asked about, with its answer."""
    seen, original = [], TPESampler.sample_relative

    def recording(sampler, study, trial, space):
        seen.append((study.trials[:-1], original(sampler, study, trial, space)))
        return seen[-1][1]

    monkeypatch.setattr(TPESampler, "sample_relative", recording)
    return seen


def test_the_default_is_optunas_tpe_on_the_real_parameters(asks):
    parameters = {"mlp_ratio": {"min": 1, "max": 3.2, "q": 0.5}, "dim": [32, 64, 96]}
    trials = search(scheduler_for(parameters, budget={"trials": 11}))
    studied, answer = asks[-1]
    assert trials[-1].params["lr"] == pytest.approx(answer["lr"], rel=1e-3)
    assert [each.params["lr"] for each in studied] == [trial.params["lr"] for trial in trials[:10]]
    assert studied[0].distributions == {
        "lr": FloatDistribution(1e-5, 1e-1, log=True),
        "dropout": FloatDistribution(0, 0.5),
        "depth": IntDistribution(1, 10),
        "pool": CategoricalDistribution(["cls", "mean"]),
        "mlp_ratio": FloatDistribution(1, 3, step=0.5),
        "dim": CategoricalDistribution([32, 64, 96]),
    }
    assert sorted(studied, key=lambda each: each.value) == sorted(studied, key=lambda each: -bowl(each.params))


def test_a_long_sweep_is_cut_to_its_best_and_a_sample(asks):
    scheduler = scheduler_for({"epochs": 1, "depth": 2, "pool": "cls", "lr": 1e-3}, budget={"trials": 999})
    points = (
        scheduler.searcher.space.draw(lambda name, case, n=n: n / 1000 if name == "dropout" else case.domain.values[0])
        for n in range(400)
    )
    scheduler.decide([trained(Trial(n, p.params, p.config, 0), 1, 1 - n / 1000) for n, p in enumerate(points)])
    dropouts = [each.params["dropout"] for each in asks[0][0]]
    assert (len(dropouts), dropouts[:40]) == (80, [n / 1000 for n in range(40)])
    assert dropouts[-1] > 0.3
