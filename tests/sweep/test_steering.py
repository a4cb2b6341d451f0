"""`hpo stop` and `hpo add` between runs. tests/engine/test_tuner.py gives orders to a sweep that is running."""

import json
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import hpo
from hpo.cli.commands import app
from hpo.core.errors import InputError, Interrupted
from hpo.storage.folder import hold
from hpo.storage.ledger import Ledger
from hpo.storage.records import Order, OrderKind, SweepState
from tests.support.functions import loss
from tests.support.sweeps import Notes, function_sweep, journal, run_here, small_sweep

pytestmark = [pytest.mark.usefixtures("trusted_import"), pytest.mark.filterwarnings("ignore:.*is outside the sweep")]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_an_added_trial_is_next_and_whole_and_on_top_of_the_budget_however_often_the_sweep_is_killed(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", budget={"trials": 4})
    folder = run_here(sweep, tmp_path, jobs=2).folder
    assert "Queued" in command("add", folder, "lr=1e-4").stdout
    assert "Queued      lr=0.0001" in command("status", folder).stdout
    for jobs in (0, 0, 1, None):
        done = run_here(sweep, tmp_path, jobs=jobs)
    assert [trial.params["lr"] == 1e-4 for trial in done.trials] == [False, False, True, False, False]
    assert (journal(tmp_path)[2], done.trials[2].state) == (list(range(1, 10)), "completed")


def test_a_stopped_trial_is_never_trained_again_and_an_old_order_stops_no_later_run(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", budget={"trials": 4})
    leader = (first := run_here(sweep, tmp_path, jobs=3)).best
    assert "is not training" in command("stop", first.folder).stdout
    assert "is stopped" in command("stop", first.folder, "--trial", leader.number).stdout
    assert "already ended" in command("stop", first.folder, "--trial", leader.number).stdout
    Ledger(first.folder).add_order(Order(OrderKind.STOP_SWEEP))
    done = run_here(sweep, tmp_path)
    assert (done.state, done.trials[leader.number].state) == ("finished", "stopped")
    assert done.trials[leader.number].history == leader.history


def test_a_function_continues_from_another_trials_checkpoint_even_once_that_is_deleted(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", {"every": 3}, budget={"trials": 1})
    parent = (first := run_here(sweep, tmp_path)).best
    with pytest.raises(InputError, match=r"from epoch 9 of 9, which leaves nothing to train\. Add epochs=18"):
        hpo.add(first, {"lr": 0.01}, from_trial=0)
    assert "epochs=12 is outside" in command("add", first.folder, "every=2", "epochs=12", "--from", 0).stderr
    (first.folder / "trials/0000").rename(tmp_path / "gone")
    best = run_here(sweep, tmp_path).best
    assert (best.parent, best.params) == (0, parent.params | {"every": 2, "epochs": 12})
    assert [(result["epoch"], result["loss"]) for result in best.history] == [
        (n, loss(best.params, n)) for n in (10, 11, 12)
    ]
    assert run_here(sweep, tmp_path).best == best


def test_an_image_trial_starts_from_its_parents_weights_unless_they_cannot_fit(tmp_path):
    sweep = small_sweep({"lr": 3e-3, "depth": [1, 2], "dropout": 0.0}, budget={"trials": 1}, metric="val_loss")
    parent = (first := run_here(sweep, tmp_path)).best
    with pytest.raises(InputError, match="The weights of trial 0 do not fit another depth"):
        hpo.add(first, {"depth": 3 - parent.params["depth"]}, from_trial=0)
    hpo.add(first, {"lr": 1e-9, "epochs": 1, "dropout": 0.1}, from_trial=0)
    hpo.add(first, {"heads": 3})
    _, child = run_here(sweep, tmp_path, notes=(notes := Notes())).trials
    assert child.value == pytest.approx(parent.value, rel=1e-3)
    assert "An order of `hpo add` is refused. The trial was not added, since" in notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add"], "Give the values to try"),
        (["add", "lr"], "write NAME=VALUE"),
        (["add", "LR=1"], "Did you mean 'lr'"),
        (["add", "lr=fast"], "lr takes 0.0001 to 1, log, and not fast"),
        (["add", "epochs=2.5"], "epochs takes 9, and not 2.5"),
        (["add", "lr=0.1", "--from", 7], "There is no trial 7"),
        (["add", "lr=0.1", "--from", 0], "has no checkpoint to continue from"),
        (["stop", "--trial", -1], "There is no trial -1"),
    ],
)
def test_a_bad_order_is_refused_and_not_recorded(tmp_path, arguments, message):
    folder = run_here(function_sweep(tmp_path, "without_checkpoints", budget={"trials": 1}), tmp_path).folder
    assert message in str(command(arguments[0], folder, *arguments[1:]).exception)
    assert Ledger(folder).orders() == {}


def test_status_gives_the_budget_that_is_used_and_left(tmp_path):
    folder = run_here(function_sweep(tmp_path, "resuming", budget={"trials": 5, "time": "1h"}), tmp_path, jobs=2).folder
    budget = json.loads(command("status", folder, "--json").stdout)["budget"]
    assert (budget["trials_used"], budget["trials_left"]) == (2, 3)
    assert budget["seconds_used"] + budget["seconds_left"] == pytest.approx(3600)
    assert "left; 2 trials started, 3 left" in command("status", folder).stdout


def test_a_run_that_is_still_starting_obeys_a_stop_and_the_next_one_does_not(tmp_path):
    class StopsAtOnce(Notes):
        def phase(self, *_):
            command("stop", "own", "--output", tmp_path)

    sweep = function_sweep(tmp_path, "resuming", budget={"trials": 1})
    with pytest.raises(Interrupted):
        run_here(sweep, tmp_path, notes=StopsAtOnce())
    assert not (tmp_path / "journal.jsonl").exists()
    assert run_here(sweep, tmp_path).state == "finished"


def test_the_time_left_runs_down_before_the_first_result(tmp_path, clock):
    folder = run_here(function_sweep(tmp_path, "resuming", budget={"time": "1h"}), tmp_path, jobs=0).folder
    ledger = Ledger(folder)
    ledger.write(sweep=replace(ledger.sweep, state=SweepState.RUNNING))
    with hold(folder):
        time.sleep(100)
        assert json.loads(command("status", folder, "--json").stdout)["budget"]["seconds_left"] < 3501
