import numpy as np
import optuna.distributions as optuna
import pytest
from ray import tune

from hpo.config.domains import Choice, Range
from hpo.core.errors import InputError
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.sweeps import Notes, script_sweep, small_sweep

pytestmark = pytest.mark.usefixtures("trusted_import")


def domains(sweep):
    plan = make_plan(*read_sweep(sweep, ()), notes := Notes())
    assert "warning" not in notes
    return {parameter.name: parameter.cases[0].domain for parameter in plan.space.parameters}


def domain_of(value):
    return domains(script_sweep("nested", parameters={"x": value, "other": tune.uniform(0, 1)}))["x"]


@pytest.mark.parametrize(
    "distribution",
    [
        tune.randint(1, 9),
        tune.lograndint(1, 9),
        tune.qrandint(2, 8, 1),
        tune.qrandint(3, 20, 4),
        tune.qlograndint(2, 12, 2),
        tune.quniform(1, 3, 0.5),
        tune.qloguniform(0.25, 2, 0.25),
        tune.choice(["a", None, 3]),
    ],
)
def test_a_distribution_has_the_values_that_tune_draws_from_it(distribution):
    assert set(domain_of(distribution)) == set(distribution.sample(size=2000, random_state=0))


@pytest.mark.parametrize(
    ("value", "domain"),
    [
        (tune.uniform(10, 100), Range(10, 100)),
        (tune.loguniform(1e-4, 1e-1), Range(1e-4, 1e-1, log=True)),
        (optuna.IntDistribution(1, 9), Range(1, 9, step=1, integer=True)),
        (optuna.FloatDistribution(1e-4, 1, log=True), Range(1e-4, 1, log=True)),
        (optuna.CategoricalDistribution(["a", "b"]), Choice(("a", "b"))),
        (tune.choice([(1, 2), np.int64(3)]), Choice(([1, 2], 3))),
        (tune.grid_search([32, 64]), Choice((32, 64))),
        ([64, 32], Choice(([64, 32],))),
        ({}, Choice(({},))),
    ],
)
def test_each_entry_of_a_tune_space_means_what_it_does_there(value, domain):
    assert domain_of(value) == domain


def test_a_list_is_a_choice_in_an_image_sweep_and_beside_a_range_of_the_sweep_files():
    assert domains(small_sweep({"dim": [16, 32], "lr": tune.loguniform(1e-4, 1e-2)}))["dim"] == Choice((16, 32))
    mixed = {"x": [1, 2], "y": {"min": 0, "max": 1}, "z": tune.uniform(0, 1)}
    assert domains(script_sweep("nested", parameters=mixed))["x"] == Choice((1, 2))


@pytest.mark.parametrize(("other", "sampler"), [([8, 4], "grid"), (tune.uniform(0, 1), "auto")])
def test_grids_alone_are_searched_as_a_grid(other, sampler):
    parameters = {"a": {"b": tune.grid_search([1, 2])}, "other": other}
    assert read_sweep(script_sweep("nested", parameters=parameters), ())[1].search.sampler == sampler


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"y": tune.sample_from(lambda config: 1)}, "parameters.x.y: tune.sample_from runs code"),
        (tune.randn(1, 2), r"parameters.x: tune.randn has no bounds.*tune.uniform\(-3, 5\)"),
        ([tune.uniform(0, 1)], "parameters.x.0: A distribution must be a parameter of its own"),
        (tune.choice([domains, domain_of]), "Give a name as text that your code looks up"),
        ({0: 1, 1: 5}, "parameters.x: Its keys must be text"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(value, message):
    with pytest.raises(InputError, match=message):
        domain_of(value)
