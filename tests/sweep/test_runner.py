"""Warm starts, Pareto searches and targets, with real training and storage."""

import shutil
import signal
from itertools import count

import pytest

from hpo.core.errors import InputError
from hpo.display.tables import print_sweep
from hpo.sweep.controller import Controller
from tests.support.sweeps import Notes, function_sweep, run_here, small_folder, small_sweep


def test_a_warm_start_begins_with_the_earlier_winner_and_outlives_its_folder(tmp_path):
    earlier = run_here(small_sweep(name="earlier", search={"early_stopping": "none"}), tmp_path)
    later = small_sweep({"depth": [1, 2]}, budget={"trials": 2}, search={"warm_start": "earlier", "seed": 5})
    assert run_here(later, tmp_path).trials[0].params["lr"] == earlier.best.params["lr"]
    with pytest.raises(InputError, match="no trained trial with any of the parameters"):
        run_here(small_sweep({"lr": 1e-3}, name="other", search={"warm_start": "earlier"}), tmp_path)
    shutil.rmtree(tmp_path / "earlier")
    assert len(run_here(later | {"budget": {"trials": 4}}, tmp_path).trials) == 4


def test_a_warm_start_from_nowhere_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"search\.warm_start.*missing"):
        run_here(small_sweep(search={"warm_start": "missing"}), tmp_path)


def test_optuna_sees_every_objective_of_a_pareto_search(tmp_path):
    sweep = small_sweep({"dim": [8, 16, 32]}, metric=["val_loss", "flops"], budget={"trials": 8})
    result = run_here(sweep, tmp_path)
    front = result.to_optuna().best_trials
    assert min(front, key=lambda trial: trial.values).user_attrs["number"] == result.best.number
    assert min(trial.params["dim"] for trial in front) == min(trial.params["dim"] for trial in result.trials)


def test_a_target_ends_a_real_sweep_with_a_tested_winner(tmp_path):
    result = run_here(small_sweep(budget={"trials": 50, "target": 0.5}), tmp_path)
    assert len(result.trials) < 10
    assert result.best.value >= 0.5
    assert result.best.test_accuracy is not None


@pytest.mark.usefixtures("trusted_import")
def test_a_space_with_few_valid_points_gets_all_its_trials_or_says_why_not(tmp_path):
    sparse = function_sweep(tmp_path, "yielding", {"x": {"min": 0.0, "max": 1.0}}, constraints=["x < 0.0006"])
    assert len(run_here(sparse | {"search": {"sampler": "random"}}, tmp_path).trials) == 12

    whole = {"lr": 0.1, "x": {"min": 1, "max": 60_000, "type": "int", "log": True}}
    few = function_sweep(tmp_path, "yielding", whole, constraints=["x < 3"], search={"sampler": "random"})
    assert len(run_here(few | {"name": "few"}, tmp_path, notes=(notes := Notes())).trials) == 2
    assert "warning: No new trial was started after 2: 50,000 random draws found no valid point" in notes


def test_with_no_test_split_the_winner_has_no_test_score_and_the_summary_says_so(tmp_path, capsys):
    sweep = run_here(small_sweep({"lr": 0.01}, data={"path": str(small_folder()), "test_fraction": 0}), tmp_path)
    print_sweep(sweep)
    assert (sweep.state, sweep.best.test_accuracy) == ("finished", None)
    assert "102 train, 18 val, 0 test" in sweep.snapshot.record.task.description
    assert "none, since data.test_fraction is 0" in capsys.readouterr().out
    assert (sweep.folder / "report.html").exists()


@pytest.mark.parametrize("call", [1, 2], ids=["at the start", "in a poll"])
def test_a_signal_that_arrives_while_the_orders_are_read_stops_the_sweep(tmp_path, monkeypatch, call):
    carry_out, calls = Controller.carry_out_orders, count(1)

    def interrupted(controller):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return carry_out(controller)

    monkeypatch.setattr(Controller, "carry_out_orders", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_here(small_sweep(), tmp_path)
