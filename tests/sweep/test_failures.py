import pytest

from hpo import open_sweep
from hpo.core.errors import NoResultError
from hpo.core.trial import Trial, TrialState
from hpo.sweep.failures import FailurePolicy
from tests.support.sweeps import Notes, run_here, witnessed_sweep


def test_failing_trials_halt_the_sweep_and_use_no_budget_once_mended(tmp_path):
    sweep, notes = witnessed_sweep(tmp_path, budget={"trials": 6}), Notes()
    (tmp_path / "broken").touch()
    with pytest.raises(NoResultError, match=r"3 trial.* in a row failed") as error:
        run_here(sweep, tmp_path, notes=notes)
    assert error.value.exit_code == 1
    assert sum("RuntimeError: the builder is broken" in line for line in notes.lines) == 1
    halted = open_sweep(tmp_path / "small")
    assert (halted.state, [(t.state, t.value) for t in halted.trials]) == ("failed", [("failed", None)] * 3)

    (tmp_path / "broken").unlink()
    assert [bool(trial.history) for trial in run_here(sweep, tmp_path).trials] == [True] * 6


def test_failures_mended_in_the_sweep_file_use_no_budget_either(tmp_path):
    with pytest.raises(NoResultError):
        run_here(witnessed_sweep(tmp_path, {"fault": "raises"}), tmp_path)
    mended = run_here(witnessed_sweep(tmp_path, {"fault": "none"}), tmp_path)
    assert [bool(trial.history) for trial in mended.trials] == [False] * 3 + [True] * 4


def test_an_exit_and_a_lack_of_host_memory_are_named(tmp_path):
    parameters, search = (
        {"fault": ["exits", "allocates", "hungry"], "lr": 1e-3},
        {"sampler": "grid", "early_stopping": "none"},
    )
    exits, allocates, hungry = run_here(
        witnessed_sweep(tmp_path, parameters, search=search), tmp_path, notes=(notes := Notes())
    ).trials
    assert (exits.state, exits.error.splitlines()[-1]) == ("failed", "SystemExit: bad config")
    assert allocates.state == "out_of_memory"
    assert [result["micro_batch_size"] for result in hungry.history] == [4] * 3
    assert "trial 2 ran out of memory, and went on in micro-batches of 4" in notes


def test_errors_are_told_apart_by_their_place_and_words_but_not_their_numbers():
    policy = FailurePolicy(notes := Notes(), retried=0)
    errors = [
        (7, "SystemExit: 3"),
        (9, "SystemExit: 4"),
        (9, "SystemExit: 5"),
        (9, "Error: one\nSee the docs."),
        (9, "Error: two\nSee the docs."),
    ]
    for number, (line, message) in enumerate(errors):
        error = f'Traceback:\n  File "nets.py", line {line}, in build\n{message}'
        policy.announce(Trial(number, {}, {}, 0, TrialState.FAILED, error=error))
    assert [line for line in notes.lines if " as trial " in line] == ["warning: trial 2 failed, as trial 1 did."]


def test_a_sweep_in_which_all_diverge_says_what_to_try(tmp_path):
    with pytest.raises(NoResultError, match=r"Every trial diverged.*lower range for `lr`"):
        run_here(witnessed_sweep(tmp_path, {"fault": "nan"}), tmp_path)


@pytest.mark.parametrize("sampler", ["auto", "tpe"])
def test_the_sampler_learns_to_avoid_what_diverges(tmp_path, sampler):
    # Of this range, 63% diverges.
    parameters = {"fault": "unstable", "lr": {"min": 1e-4, "max": 1, "log": True}, "epochs": 1}
    sweep = run_here(
        witnessed_sweep(tmp_path, parameters, budget={"trials": 50}, search={"sampler": sampler}), tmp_path
    )
    diverged = [trial.state == "diverged" for trial in sweep.trials]
    assert diverged == [trial.params["lr"] > 3e-3 for trial in sweep.trials]
    assert sum(diverged[20:]) < 0.45 * 30
    assert sweep.best.state == "completed"
