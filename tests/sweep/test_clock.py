"""Time budgets, on the real runner and real training. The `clock` fixture makes each step take an exact time."""

import pytest

import hpo
from hpo.core.errors import InputError, NoResultError
from hpo.display.tables import print_summary
from hpo.storage.ledger import Ledger
from hpo.sweep.runner import run_sweep
from tests.support.sweeps import InProcessEngine, Notes, function_sweep, run_here, small_sweep, witnessed_sweep

pytestmark = pytest.mark.usefixtures("clock")


def timed(home, seconds, step_seconds, epochs=12, **sections):
    """An epoch has 21 steps, and the validation and the test take 5 more each."""
    parameters = {"epochs": epochs, "step_seconds": step_seconds, "batch_size": 4}
    return witnessed_sweep(home, parameters, **{"budget": {"time": seconds}, "metric": "val_loss", **sections})


@pytest.mark.parametrize("epochs", [12, "auto"])
@pytest.mark.parametrize(("seconds", "step_seconds"), [(30, 0.1), (120, 1), (120, 6), (30, 4), (3600, 100)])
def test_any_budget_ends_on_time_with_a_tested_winner(seconds, step_seconds, epochs, clock, tmp_path):
    done = run_here(timed(tmp_path, seconds, step_seconds, epochs), tmp_path)
    assert clock.seconds <= seconds + max(15, 0.05 * seconds)
    assert (done.state, done.best.provisional) == ("finished", False)
    assert done.best.value == min(trial.value for trial in done.trials if trial.history)
    assert done.best.test_accuracy is not None
    assert hpo.load_model(done.folder).classes == ["bag", "sandal", "trouser"]
    assert (done.folder / "report.html").exists()


@pytest.mark.parametrize("epochs", [12, "auto"])
def test_the_summary_asks_for_more_time_and_a_larger_budget_continues(epochs, clock, tmp_path, capsys):
    first = run_here(timed(tmp_path, 80, 1, epochs), tmp_path)
    print_summary(first)
    assert "would help: the winner" in capsys.readouterr().out
    before, ended_at = [trial.history for trial in first.trials], clock.seconds

    run_here(timed(tmp_path, 80, 1, epochs), tmp_path)
    assert clock.seconds - ended_at < 1  # Not one step, which takes a second.
    more = run_here(timed(tmp_path, 400, 1, epochs), tmp_path)
    assert 380 < clock.seconds < 420
    assert [trial.history[: len(earlier)] for trial, earlier in zip(more.trials, before, strict=False)] == before
    assert more.best.value < first.best.value
    assert more.best.test_accuracy is not None


@pytest.mark.parametrize("epochs", [12, "auto"])
@pytest.mark.parametrize(
    ("fault", "cause"), [("nan_later", "loss was nan"), ("hungry_later", "It broke"), ("raises_later", "It broke")]
)
def test_the_best_validated_weights_win_though_their_trial_broke_afterwards(fault, cause, epochs, tmp_path):
    parameters, notes = {"epochs": epochs, "step_seconds": 1, "fault": fault}, Notes()
    done = run_here(witnessed_sweep(tmp_path, parameters, budget={"time": 60, "trials": 1}), tmp_path, notes=notes)
    assert (done.state, done.best.state) == ("finished", "stopped")
    assert done.best.test_accuracy is not None
    assert cause in done.best.error
    assert "was stopped, and keeps its score" in notes
    assert hpo.load_model(done.folder).classes == ["bag", "sandal", "trouser"]


def test_only_the_leader_keeps_its_score_when_it_diverges(tmp_path):
    parameters = {"step_seconds": 1, "fault": "nan_later"}
    sections = {"budget": {"time": 600, "trials": 6}, "metric": "val_loss", "search": {"early_stopping": "none"}}
    trials = run_here(witnessed_sweep(tmp_path, parameters, **sections), tmp_path).trials
    losses = [trial.history[0]["val_loss"] for trial in trials]
    led = [loss == min(losses[: index + 1]) for index, loss in enumerate(losses)]
    assert [trial.state for trial in trials] == ["stopped" if has_led else "diverged" for has_led in led]
    assert not all(led)


def test_a_winner_that_was_trained_in_full_asks_for_no_more_time(tmp_path, capsys):
    print_summary(run_here(timed(tmp_path, 60, 0.1, 2, budget={"time": 60, "trials": 2}), tmp_path))
    assert "More time" not in capsys.readouterr().out


def test_a_start_that_fails_is_not_charged(clock, tmp_path):
    class SlowToFail(InProcessEngine):
        def run(self, dispatcher, *arguments):
            clock.seconds += 50
            dispatcher.poll({})
            raise InputError("The cluster did not answer.")

    with pytest.raises(InputError):
        run_sweep(timed(tmp_path, 60, 1), tmp_path, engine=SlowToFail(), reporter=Notes(), mirrored=False)
    assert Ledger(tmp_path / "small").sweep.seconds == 0
    assert run_here(timed(tmp_path, 60, 1), tmp_path).best.test_accuracy is not None
    assert clock.seconds > 50 + 40


def test_a_start_that_takes_the_whole_budget_says_so_and_is_not_charged(clock, tmp_path):
    class SlowToStart(InProcessEngine):
        def run(self, *arguments):
            clock.seconds += 70
            super().run(*arguments)

    with pytest.raises(NoResultError, match=r"before any trial had a result\. This run is not charged"):
        run_sweep(timed(tmp_path, 60, 1), tmp_path, engine=SlowToStart(), reporter=Notes(), mirrored=False)
    assert run_here(timed(tmp_path, 60, 1), tmp_path).state == "finished"


@pytest.mark.parametrize(
    ("budget", "seconds", "message"), [({"time": 150}, 150, "The time budget ended"), ({"trials": 2}, 1800, "Gave up")]
)
def test_the_wait_for_a_node_is_announced_bounded_and_not_charged(budget, seconds, message, clock, tmp_path):
    class NoNodes(InProcessEngine):
        def run(self, dispatcher, *arguments):
            while True:
                dispatcher.waiting_for("a node")
                clock.seconds += 1

    with pytest.raises(InputError, match=f"{message} after .* waiting for a node"):
        run_sweep(small_sweep(budget=budget), tmp_path, engine=NoNodes(), reporter=(notes := Notes()), mirrored=False)
    assert clock.seconds == pytest.approx(seconds, abs=1)
    assert notes.lines.count("Waiting for a node") == -(-seconds // 60)
    assert Ledger(tmp_path / "small").sweep.seconds == 0


@pytest.mark.usefixtures("trusted_import")
@pytest.mark.parametrize("name", ["resuming", "without_checkpoints"])
def test_a_function_too_slow_to_finish_ends_on_time_with_a_winner(name, clock, tmp_path):
    done = run_here(function_sweep(tmp_path, name, {"epoch_seconds": 25}, budget={"time": 120}), tmp_path)
    assert clock.seconds <= 120 + 15
    assert (done.state, done.best.value) == ("finished", min(trial.value for trial in done.trials))


@pytest.mark.parametrize(
    ("parameters", "budget", "message"),
    [
        ({"epochs": "auto"}, {"trials": 4}, "Add one: `budget: {time: 10m}`"),
        ({"epochs": ["auto", 5]}, {"time": 60}, "for all trials or for none"),
        ({"epochs": "auto", "schedule": "cosine"}, {"time": 60}, "learning rate stays constant"),
    ],
)
def test_what_cannot_go_with_auto_epochs_is_refused(parameters, budget, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_here(small_sweep(parameters, budget=budget), tmp_path)
