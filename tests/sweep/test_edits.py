"""Edits to the file of a sweep that is running."""

import pytest

from hpo.core.errors import InputError
from hpo.function.runner import FunctionRunner
from hpo.storage.ledger import Ledger
from hpo.sweep.code_versions import CodeVersions
from hpo.sweep.controller import Controller
from hpo.sweep.edits import FileWatcher
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.resume import require_continuable
from hpo.sweep.runner import run_sweep
from tests.support.sweeps import InProcessEngine, Notes, function_sweep, journal, run_here, small_sweep, write_sweep

pytestmark = pytest.mark.usefixtures("trusted_import")


class CountingEngine(InProcessEngine):
    starts = 0

    def run(self, *arguments):
        self.starts += 1
        super().run(*arguments)


def run_edited(home, sweep, edit, overrides=(), after_jobs=1):
    """Saves the edit when a job has ended. Returns the sweep, what the run said, and how often workers were started."""
    file, engine = write_sweep(home / "sweep.yaml", sweep), CountingEngine()

    class Editing(Notes):
        jobs = 0

        def job_ended(self, trial, record):
            self.jobs += 1
            if self.jobs == after_jobs:
                file.write_text(edit) if isinstance(edit, str) else write_sweep(file, sweep | edit)

    notes = Editing()
    return (
        run_sweep(file, home, engine=engine, reporter=notes, overrides=overrides, mirrored=False),
        notes,
        engine.starts,
    )


@pytest.fixture
def at_once(monkeypatch):
    """Jobs take milliseconds here, so every poll looks at the file and waits for the new plan."""
    new_plan = FileWatcher.new_plan
    monkeypatch.setattr("hpo.sweep.driver._POLL_SECONDS", 0)
    monkeypatch.setattr(FileWatcher, "new_plan", lambda self, wait: new_plan(self, wait=True))


@pytest.mark.usefixtures("at_once")
def test_more_trials_and_another_range_are_taken_up_by_the_same_workers_over_the_commands_own_value(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", {"lr": {"min": 0.1, "max": 1}}, budget={"trials": 3})
    edit = {"budget": {"trials": 8}, "parameters": sweep["parameters"] | {"lr": {"min": 1e-4, "max": 0.05}}}
    done, notes, starts = run_edited(tmp_path, sweep, edit, ["budget.trials=4", "keep_checkpoints=1"])
    assert [trial.in_space for trial in done.trials] == [False] * 2 + [True] * 6
    assert (starts, done.snapshot.record.settings.keep_checkpoints) == (1, 1)
    assert "Changed budget.trials: 4 -> 8" in notes


@pytest.mark.usefixtures("at_once")
def test_an_edit_that_needs_other_workers_gets_them(tmp_path):
    sweep = small_sweep({"epochs": 1}, budget={"trials": 3})
    models = {"epochs": 1, "batch_size": 16, "model": ["vit", "resnet"], "width": 4, "layers": [1]}
    edit = {"parameters": sweep["parameters"] | models, "search": {"points_to_evaluate": [{"model": "resnet"}]}}
    done, _, starts = run_edited(tmp_path, sweep, edit)
    assert ([trial.params["model"] for trial in done.trials], starts) == (["vit", "vit", "resnet"], 2)
    assert {trial.state for trial in done.trials} == {"completed"}


def test_an_edit_at_the_last_moment_is_not_missed(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", {"epochs": 1}, budget={"trials": 1})
    assert len(run_edited(tmp_path, sweep, {"budget": {"trials": 2}})[0].trials) == 2


@pytest.mark.usefixtures("at_once")
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ("budget: [", "this is not valid YAML"),
        ({"budget": {"trails": 9}}, "Did you mean 'trials'"),
        ({"metric": {"name": "loss", "mode": "max"}}, "The mode of loss has changed"),
        ({"name": "other"}, "Another name is another sweep"),
    ],
)
def test_an_edit_that_run_would_refuse_is_explained_once_and_the_sweep_goes_on(tmp_path, edit, reason):
    done, notes, _ = run_edited(tmp_path, function_sweep(tmp_path, "resuming", budget={"trials": 4}), edit)
    (warning,) = notes.warnings
    assert "is not taken up" in warning
    assert reason in warning
    assert (done.state, len(journal(tmp_path))) == ("finished", 4)


@pytest.mark.parametrize(
    ("before", "after", "epochs"), [(None, 30, (20, 30)), (1000, 30, (20, 30)), (30, 1000, (50, 50))]
)
def test_a_running_job_follows_a_changed_time_budget(tmp_path, clock, monkeypatch, before, after, epochs):
    def sweep(seconds):
        slow = {"epochs": 50, "epoch_seconds": 1}
        budget = {"trials": 1, "time": seconds}
        return function_sweep(tmp_path, "without_checkpoints", slow, budget=budget, search={"early_stopping": "none"})

    def run_and_edit(runner, job, *arguments):
        controller.take_up(make_plan(*read_sweep(sweep(after), ()), Notes()))
        return run(runner, job, *arguments)

    def remember(self):
        nonlocal controller
        controller = self
        return True

    controller, run = None, FunctionRunner.run
    monkeypatch.setattr(Controller, "has_work", remember)
    monkeypatch.setattr(FunctionRunner, "run", run_and_edit)
    assert epochs[0] <= len(run_here(sweep(before), tmp_path, jobs=1).trials[0].history) <= epochs[1]


def test_the_metric_cannot_change_under_a_job_that_has_yet_to_report(tmp_path):
    sweep = function_sweep(tmp_path, "resuming")
    controller = Controller(Ledger(tmp_path), plan := make_plan(*read_sweep(sweep, ()), Notes()), Notes(), lambda: 0)
    controller.next_job(1)
    edited = make_plan(*read_sweep(sweep, ["metric.name=size"]), Notes())
    with pytest.raises(InputError, match="This was loss and is now size"):
        require_continuable(controller.ledger, edited, CodeVersions(plan.task, tmp_path), controller.ledger.trials)
