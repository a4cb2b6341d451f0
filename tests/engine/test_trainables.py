"""Class trainables, and Tune's storage, through the real runner."""

import math
import pickle
from pathlib import Path

import pytest

import hpo
from hpo.engine.compat import loopback_only
from tests.support.sweeps import function_sweep, run_here, script_sweep

pytestmark = [pytest.mark.usefixtures("trusted_import"), pytest.mark.filterwarnings("ignore:.*is outside the sweep")]
PARAMETERS = {"epochs": 9, "lr": {"min": 1e-4, "max": 1, "log": True}}


@pytest.fixture(autouse=True)
def _no_network():
    """A trainable asks for its machine's address, which Ray would look for on the network if it is not running."""
    with loopback_only():
        yield


def steps(noted, number):
    return [step for trial, step in noted() if trial == number and step != "cleanup"]


@pytest.mark.parametrize(("name", "ended"), [("Resuming", "paused"), ("Counting", "stopped")])
def test_a_class_is_paused_if_it_has_checkpoints_and_else_stopped_and_repeats_no_step(tmp_path, noted, name, ended):
    sweep = run_here(script_sweep(name, parameters=PARAMETERS), tmp_path)
    assert {trial.state for trial in sweep.trials} == {"completed", ended}
    for trial in sweep.trials:
        assert steps(noted, trial.number) == [result["epoch"] for result in trial.history]
        assert [step for number, step in noted() if number == trial.number][-1] == "cleanup"
    assert sweep.best.value == min((math.log10(trial.params["lr"]) + 2) ** 2 for trial in sweep.trials) + 1 / 9
    assert set(sweep.best.history[0]) == {"epoch", "seconds", "finished_at", "loss"}


def test_a_class_goes_on_after_a_kill_and_under_another_trials_parameters(tmp_path, noted):
    sweep = script_sweep("Resuming", parameters=PARAMETERS, budget={"trials": 1})
    (tmp_path / "kill").write_text("[0, 4]")
    with pytest.raises(GeneratorExit):
        run_here(sweep, tmp_path)
    hpo.add(run_here(sweep, tmp_path), {"lr": 0.01, "epochs": 12}, from_trial=0)
    best = run_here(sweep, tmp_path).best
    assert (steps(noted, 0), steps(noted, 1)) == ([1, 2, 3, 4, *range(4, 10)], [10, 11, 12])
    assert (best.number, best.state, best.value) == (1, "completed", 1 / 12)
    assert [pickle.loads(file.read_bytes()) for file in Path(best.checkpoint).iterdir()] == [{"steps": 12}]


def test_a_function_has_tunes_storage(tmp_path):
    assert run_here(function_sweep(tmp_path, "using_its_storage", budget={"trials": 2}), tmp_path).best.value == 7
