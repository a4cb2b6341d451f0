import json

import pytest

from hpo.config.nesting import nested_config
from hpo.core.errors import InputError
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.sweeps import Notes, run_here, script_sweep, write_sweep

pytestmark = pytest.mark.usefixtures("trusted_import")
LR = {"min": 1e-4, "max": 1, "log": True}


def test_a_function_gets_its_config_as_it_was_nested_and_all_else_uses_dotted_names(tmp_path):
    optim = {"lr": LR, "type": ["sgd", "adam"], "momentum": {"value": 0.9, "when": 'optim.type == "sgd"'}}
    search = {"points_to_evaluate": [{"optim": {"lr": 0.5}, "optim.type": "adam"}]}
    sweep = script_sweep("nested", parameters={"optim": optim}, search=search, constraints="optim.lr > 0.01")
    trials = run_here(sweep, tmp_path).trials
    assert trials[0].params == {"optim.lr": 0.5, "optim.type": "adam"}
    for trial in trials:
        given = json.loads(trial.history[0]["config"])["optim"]
        assert {f"optim.{name}": value for name, value in given.items()} == trial.params
        assert given["lr"] > 0.01
        assert ("momentum" in given) == (given["type"] == "sgd")


def test_a_dotted_name_can_be_read_both_ways():
    config = nested_config({"a.b.c": 1, "d": 2}, {})
    assert (config["a.b.c"], config["a"]["b"]["c"], config.get("a").get("x", 3), config.get("x")) == (1, 1, 3, None)
    assert type(nested_config({"a.b": 1}, {"a.b": ("a", "b")})) is dict


@pytest.mark.parametrize("written", [{"optim": {"lr": LR}}, {"optim.lr": LR}])
def test_set_reaches_a_nested_parameter(written):
    settings = read_sweep(script_sweep("nested", parameters=written), ["parameters.optim.lr=0.5"])[1]
    assert settings.parameters == {"optim.lr": 0.5}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"optim": {"lr": {"min": 2, "max": 1}}}, r"sweep.yaml:\d+: parameters.optim.lr: min \(2\) is above max"),
        ({"optim": {"lr": {"low": 0, "high": 1}}}, "parameters.optim.lr.low: unknown key"),
        ({"optim": {"lr": 1}, "optim.lr": 2}, "given twice"),
    ],
)
def test_a_fault_in_a_group_names_its_line(tmp_path, parameters, message):
    file = write_sweep(tmp_path / "sweep.yaml", script_sweep("nested", parameters=parameters))
    with pytest.raises(InputError, match=message):
        make_plan(*read_sweep(file, ()), Notes())


def test_a_dotted_name_joins_the_group_that_it_names():
    document, _ = read_sweep(script_sweep("nested", parameters={"optim": {"lr": 1}, "optim.decay": 2}), ())
    assert nested_config(document.data["parameters"], document.nested) == {"optim": {"lr": 1, "decay": 2}}
