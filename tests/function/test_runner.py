"""Tune functions of every kind, through the real runner. tests/engine/test_tuner.py has them on Ray."""

import json
from pathlib import Path

import pytest

from hpo import open_sweep
from hpo.core.errors import InputError, NoResultError
from tests.support.functions import assert_has_tree, loss
from tests.support.sweeps import Notes, function_sweep, journal, run_here

pytestmark = pytest.mark.usefixtures("trusted_import")


def losses(sweep):
    return [(t.params["lr"], t.state, [result["loss"] for result in t.history]) for t in sweep.trials]


def assert_the_best_configuration_won(sweep):
    assert sweep.best.params == min((trial.params for trial in sweep.trials), key=lambda params: loss(params, 1))
    assert (sweep.state, sweep.best.state) == ("finished", "completed")
    for trial in sweep.trials:
        expected = [loss(trial.params, epoch + 1) for epoch in range(len(trial.history))]
        assert [result["loss"] for result in trial.history] == expected


def kill_in_epoch(epoch, sweep, home):
    (home / "kill").write_text(str(epoch))
    with pytest.raises(GeneratorExit):
        run_here(sweep, home)


@pytest.mark.parametrize("every", [1, 3])
def test_a_function_that_resumes_is_paused_and_promoted_and_repeats_no_epoch(tmp_path, every):
    sweep = run_here(function_sweep(tmp_path, "resuming", {"every": every}), tmp_path)
    assert_the_best_configuration_won(sweep)
    assert {trial.state for trial in sweep.trials} == {"completed", "paused"}
    assert journal(tmp_path) == {t.number: list(range(1, len(t.history) + 1)) for t in sweep.trials}
    assert sum(len(trial.history) for trial in sweep.trials) < 0.65 * 12 * 9
    folder = Path(sweep.best.checkpoint)
    assert json.loads((folder / "state.json").read_text()) == {"epoch": 9, "lr": sweep.best.params["lr"]}
    assert sorted(path.name for path in folder.rglob("*")) == ["epoch-9", "model.pkl", "state.json"]


@pytest.mark.parametrize("name", ["without_checkpoints", "saving_but_not_resuming"])
def test_a_function_that_cannot_resume_is_stopped_early_and_called_once(tmp_path, name):
    sweep = run_here(function_sweep(tmp_path, name), tmp_path)
    assert_the_best_configuration_won(sweep)
    assert {trial.state for trial in sweep.trials} == {"completed", "stopped"}
    cleaned_up = [0] * (name == "without_checkpoints")
    assert journal(tmp_path) == {t.number: [*range(1, len(t.history) + 1), *cleaned_up] for t in sweep.trials}
    assert (sweep.best.checkpoint is None) == (name == "without_checkpoints")


@pytest.mark.parametrize(
    ("name", "parameters", "begun"),
    [
        ("resuming", {}, [1, 2, 3, 4, 5, 6, 6, 7, 8, 9]),
        ("resuming", {"every": 4}, [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9]),
        ("saving_but_not_resuming", {}, [1, 2, 3, 4, 5, 6, *range(1, 10)]),
    ],
)
def test_after_a_kill_a_trial_goes_on_from_its_checkpoint_or_starts_again(tmp_path, name, parameters, begun):
    sweep = function_sweep(tmp_path, name, parameters, budget={"trials": 1})
    kill_in_epoch(6, sweep, tmp_path)
    assert_the_best_configuration_won(run_here(sweep, tmp_path, notes=(notes := Notes())))
    assert journal(tmp_path) == {0: begun}
    assert "warning" not in notes


@pytest.mark.parametrize("name", ["resuming", "without_checkpoints"])
def test_a_kill_does_not_change_the_search(tmp_path, name):
    (calm := tmp_path / "calm").mkdir()
    kill_in_epoch(3, function_sweep(tmp_path, name), tmp_path)
    assert losses(run_here(function_sweep(tmp_path, name), tmp_path)) == losses(
        run_here(function_sweep(calm, name), calm)
    )


@pytest.mark.parametrize(("name", "reports"), [("returning_a_dict", 1), ("yielding", 3), ("without_checkpoints", 3)])
def test_without_epochs_every_trial_runs_until_the_function_returns(tmp_path, name, reports):
    sweep = run_here(function_sweep(tmp_path, name, {"epochs": None}), tmp_path)
    assert_the_best_configuration_won(sweep)
    assert {(t.state, len(t.history), t.epochs) for t in sweep.trials} == {("completed", reports, None)}


def test_a_function_that_returns_before_its_epochs_is_complete(tmp_path):
    sweep = run_here(function_sweep(tmp_path, "resuming", {"returns_after": 3}), tmp_path)
    assert_the_best_configuration_won(sweep)
    assert len(sweep.best.history) == 3


@pytest.mark.parametrize(
    ("name", "epochs"), [("resuming", 4), ("without_checkpoints", 4), ("without_checkpoints", None)]
)
def test_a_time_budget_ends_the_sweep_with_a_winner(tmp_path, name, epochs):
    sweep = function_sweep(tmp_path, name, {"epochs": epochs, "epoch_seconds": 0.02}, budget={"time": 3})
    assert run_here(sweep, tmp_path).best.state == "completed"


def test_a_function_that_ignores_its_epochs_is_ended_at_the_next_report(tmp_path):
    sweep = run_here(function_sweep(tmp_path, "resuming", {"returns_after": 99}, budget={"trials": 1}), tmp_path)
    assert (len(sweep.best.history), journal(tmp_path)[0][-1]) == (9, 10)
    assert json.loads(Path(sweep.best.checkpoint, "state.json").read_text())["epoch"] == 9


def test_a_function_with_epochs_of_its_own_may_report_each_batch_and_is_not_complete_when_killed(tmp_path):
    sweep = function_sweep(tmp_path, "reporting_each_batch", {"epochs": 3})
    kill_in_epoch(17, sweep, tmp_path)
    done = run_here(sweep, tmp_path)
    assert_the_best_configuration_won(done)
    assert {len(trial.history) for trial in done.trials if trial.state == "completed"} == {30}
    assert "stopped" in {trial.state for trial in done.trials}


@pytest.mark.parametrize(("change", "imports"), [("net['weight'] += 1", 4), ("pass", 1)])
def test_each_trial_starts_from_the_state_of_a_fresh_import(tmp_path, change, imports):
    (tmp_path / (name := f"top_level_{imports}.py")).write_text(
        f"open({str(tmp_path / 'imports')!r}, 'a').write('x')\nnet = {{'weight': 0}}\n"
        f"def fit(config):\n    before = net['weight']\n    {change}\n    return {{'loss': before}}\n"
    )
    sweep = function_sweep(tmp_path, "", {"epochs": None}, train=f"{tmp_path / name}:fit", budget={"trials": 4})
    assert [trial.value for trial in run_here(sweep, tmp_path).trials] == [0] * 4
    assert len((tmp_path / "imports").read_text()) == imports


@pytest.mark.parametrize("shares_the_disk", [True, False])
def test_the_files_that_a_trial_writes_are_kept(tmp_path, monkeypatch, shares_the_disk):
    if not shares_the_disk:
        monkeypatch.setattr("hpo.storage.transfer.CheckpointActor.sweep_folder", lambda self: tmp_path / "elsewhere")
    sweep = run_here(function_sweep(tmp_path, "writing_a_file", budget={"trials": 2}), tmp_path)
    assert Path(sweep.best.files, "model.txt").read_text() == str(sweep.best.params["lr"])
    assert len(list(sweep.folder.glob("files/*/model.txt"))) == 2


def test_a_checkpoint_that_is_saved_after_the_loop_is_kept(tmp_path):
    sweep = run_here(function_sweep(tmp_path, "saving_after_its_loop"), tmp_path)
    assert_the_best_configuration_won(sweep)
    assert json.loads(Path(sweep.best.checkpoint, "state.json").read_text()) == {
        "epoch": 9,
        "lr": sweep.best.params["lr"],
    }
    assert "stopped" in {trial.state for trial in sweep.trials}


def test_a_number_that_is_returned_after_reports_is_no_score_and_a_reported_list_is_copied(tmp_path):
    sweep = run_here(function_sweep(tmp_path, "returning_an_exit_code", {"epochs": None}), tmp_path)
    assert [result["curve"] for result in sweep.best.history] == [[1], [1, 2], [1, 2, 3]]


def test_trials_that_failed_on_floats_are_not_tried_again_once_the_range_is_whole(tmp_path):
    (tmp_path / "sized.py").write_text("def train(config):\n    return len(range(config['n']))\n")

    def sweep(**kind):
        return function_sweep(tmp_path, "", {"n": {"min": 2, "max": 99, **kind}}, train=f"{tmp_path}/sized.py:train")

    with pytest.raises(NoResultError):
        run_here(sweep(), tmp_path)
    assert [trial.state for trial in run_here(sweep(type="int"), tmp_path).trials] == ["failed"] * 3 + [
        "completed"
    ] * 12


def test_disk_use_is_bounded(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", budget={"trials": 30}, keep_checkpoints=2, search={"max_paused": 3})
    assert len(list(run_here(sweep, tmp_path).folder.glob("trials/*/checkpoint-*"))) <= 2 + 2 * 3


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", budget={"trials": 1})
    kill_in_epoch(6, sweep, tmp_path)
    (tmp_path / "own/trials/0000/checkpoint-0005/epoch-5/model.pkl").unlink()
    assert_the_best_configuration_won(run_here(sweep, tmp_path, notes=(notes := Notes())))
    assert "falls back to epoch 4" in notes


def test_a_checkpoint_larger_than_a_chunk_arrives_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("hpo.storage.transfer.CHUNK_BYTES", 7)
    assert_the_best_configuration_won(run_here(function_sweep(tmp_path, "resuming", budget={"trials": 2}), tmp_path))


def test_linked_and_empty_folders_and_execute_bits_are_saved_and_resumed_from(tmp_path):
    sweep = function_sweep(tmp_path, "resuming", {"tree": True}, budget={"trials": 1})
    kill_in_epoch(3, sweep, tmp_path)
    assert_has_tree(Path(run_here(sweep, tmp_path).best.checkpoint))
    assert journal(tmp_path) == {0: [1, 2, 3, *range(3, 10)]}


def test_every_report_of_every_thread_is_a_result(tmp_path):
    sweep = run_here(
        function_sweep(tmp_path, "reporting_from_threads", {"epochs": None}, budget={"trials": 1}), tmp_path
    )
    assert sorted(result["index"] for result in sweep.best.history) == list(range(80))
    assert [result["epoch"] for result in sweep.best.history] == list(range(1, 81))


def test_a_pareto_search_weighs_any_two_metrics(tmp_path):
    metric = [{"name": "loss", "mode": "min"}, {"name": "size", "mode": "max"}]
    sweep = run_here(function_sweep(tmp_path, "resuming", metric=metric, budget={"trials": 20}), tmp_path)
    done = {t.number: (t.value, -(t.params["lr"] ** 0.5)) for t in sweep.trials if t.state == "completed"}
    front = [n for n, p in done.items() if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in done.values())]
    assert sorted(trial.number for trial in sweep.front) == front
    assert len(front) > 2
    assert all(row["size"] == row["params"]["lr"] ** 0.5 and row["checkpoint"] for row in sweep.to_json()["front"])
    assert sorted(trial.user_attrs["number"] for trial in sweep.to_optuna().best_trials) == front


def test_conditions_and_constraints_decide_the_config(tmp_path):
    parameters = {
        "epochs": None,
        "model": ["tree", "linear"],
        "depth": {"min": 1, "max": 9, "type": "int", "when": 'model == "tree"'},
        "layers": {"value": [64, 32]},
    }
    sweep = run_here(function_sweep(tmp_path, "returning_a_dict", parameters, constraints="depth != 5"), tmp_path)
    for trial in sweep.trials:
        given = {name.removeprefix("config/"): v for name, v in trial.history[0].items() if name.startswith("config/")}
        assert given == trial.params
        assert ("depth" in given) == (given["model"] == "tree")
        assert (given["layers"], given.get("depth") == 5) == ([64, 32], False)


def test_confirmation_gives_each_repeat_a_seed_of_its_own(tmp_path):
    sections = {"metric": {"name": "noise", "mode": "max"}, "confirm": {"top": 2, "seeds": 2}}
    sweep = run_here(function_sweep(tmp_path, "returning_a_dict", {"epochs": None}, **sections), tmp_path)
    assert len({replica["value"] for replica in sweep.to_json()["replicas"]}) == 4
    assert sweep.best.confirmation["seeds"] == 2


def test_history_holds_the_metrics_under_the_functions_names_as_strict_json(tmp_path):
    sweep = function_sweep(tmp_path, "reporting_many_kinds", metric={"name": "val/loss", "mode": "min"})
    (result,) = json.loads(json.dumps(run_here(sweep, tmp_path).to_json(), allow_nan=False))["best"]["history"]
    del result["seconds"], result["finished_at"]
    assert result == {
        "val/loss": 0.25,
        "val/f1 (macro)": 0.5,
        "epoch": 0,
        "score": 7,
        "note": "<b>fine</b>",
        "grad_norm": None,
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "did not report the metric 'loss'. It reported: los. Did you mean 'los'"),
        ("text", r"reported '0.5' \(str\) for the metric 'loss', which is not a number"),
        ("list", r"reported \[1, 2\] \(list\) for the metric 'loss'"),
        ("silent", "ended without reporting the metric 'loss'"),
    ],
)
def test_a_bad_metric_is_one_error_and_costs_no_budget_once_fixed(tmp_path, fault, message):
    with pytest.raises(InputError, match=message):
        run_here(function_sweep(tmp_path, "misbehaving", {"fault": fault}), tmp_path, notes=(notes := Notes()))
    assert "warning" not in notes
    assert not (tmp_path / "journal.jsonl").exists()  # The function's own `except` saw nothing.
    fixed = run_here(function_sweep(tmp_path, "misbehaving", {"fault": "none"}), tmp_path)
    assert [bool(trial.history) for trial in fixed.trials] == [False] + [True] * 12


@pytest.mark.parametrize(
    ("fault", "state", "error"),
    [
        ("nan", "diverged", "loss was nan in report 1."),
        ("huge", "diverged", "loss was too large for a float in report 1."),
        ("offline", "failed", "ConnectionError: No answer from https://host/api"),
        ("exits", "failed", "SystemExit: bad config"),
        ("relative", "failed", "give input files by absolute paths"),
    ],
)
def test_each_failure_has_its_state_and_names_its_cause(tmp_path, fault, state, error):
    with pytest.raises(NoResultError):
        run_here(function_sweep(tmp_path, "misbehaving", {"fault": fault}), tmp_path)
    trial = open_sweep(tmp_path / "own").trials[0]
    assert (trial.state, error in trial.error, "runner.py" in trial.error) == (state, True, False)


def test_the_working_folder_stays_if_tunes_variable_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    assert run_here(function_sweep(tmp_path, "misbehaving", {"fault": "relative"}), tmp_path).best.value == 1


def test_a_yield_of_nothing_is_passed_over(tmp_path):
    sweep = run_here(function_sweep(tmp_path, "yielding_nothing_at_times", budget={"trials": 1}), tmp_path)
    assert [result["loss"] for result in sweep.best.history] == [2, 1]


def test_a_long_error_is_cut_short(tmp_path):
    with pytest.raises(NoResultError) as failure:
        run_here(function_sweep(tmp_path, "failing_at_length"), tmp_path, notes=(notes := Notes()))
    for text in (notes.warnings[0], *failure.value.__notes__):
        assert len(text) < 5000
        assert "ValueError: start xxx" in text
        assert text.rstrip().endswith("xxx end")
