from tests.support.processes import hpo
from tests.support.sweeps import Notes, run_here, small_sweep, witnessed_sweep, write_sweep

HEAVY = {"epochs": 100_000, "dim": 256}


def test_check_warns_of_a_budget_that_is_too_small_and_says_what_to_change(tmp_path):
    file = write_sweep(tmp_path / "sweep.yaml", small_sweep(HEAVY, budget={"time": "2m"}))
    said = hpo("check", file).stderr
    assert "budget.time (2m 00s) is too small for this space" in said
    assert "set `epochs: auto`" in said
    assert "too small" not in hpo("check", file, "--set", "parameters.epochs=auto").stderr


def test_run_warns_before_it_trains(tmp_path):
    run_here(small_sweep(HEAVY, budget={"time": "2m"}), tmp_path, notes=(notes := Notes()), jobs=0)
    assert "is too small for this space" in notes


def test_a_model_that_is_slower_than_its_flops_say_is_warned_of_once_it_has_been_timed(clock, tmp_path):
    sweep = witnessed_sweep(tmp_path, {"epochs": 12, "step_seconds": 2}, budget={"time": "2m"})
    run_here(sweep, tmp_path, notes=(notes := Notes()))
    assert sum("At the pace so far, a usual trial needs 3m 12s" in line for line in notes.lines) == 1
