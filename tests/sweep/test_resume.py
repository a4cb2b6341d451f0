"""A finished sweep is run again with another sweep file."""

import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from hpo.core.errors import InputError
from hpo.sweep.runner import run_sweep
from tests.support.sweeps import InProcessEngine, Notes, run_here, small_folder, small_sweep, write_sweep

GRID = {"lr": 3e-3, "dim": [8, 16], "depth": {"min": 1, "max": 2}}


@pytest.fixture
def first(tmp_path):
    return run_here(small_sweep(GRID), tmp_path)


def again(first, parameters=None, **sections):
    sweep = run_here(small_sweep(GRID | (parameters or {}), **sections), first.folder.parent, notes=(notes := Notes()))
    for old, new in zip(first.trials, sweep.trials, strict=False):
        assert (new.params, new.history[: len(old.history)]) == (old.params, old.history)
    return sweep, notes


def test_a_finite_space_is_tried_once_and_a_larger_budget_adds_nothing(first):
    sweep, notes = again(first, budget={"trials": 9})
    assert sorted((t.params["dim"], t.params["depth"]) for t in sweep.trials) == [(8, 1), (8, 2), (16, 1), (16, 2)]
    assert "Changed budget.trials: 4 -> 9" in notes


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"depth": {"min": 1, "max": 3}}, "parameters.depth: {min: 1, max: 2} -> {min: 1, max: 3}"),
        ({"dim": [8, 16, 12]}, "parameters.dim: [8, 16] -> [8, 16, 12]"),
        ({"lr": {"min": 1e-3, "max": 1e-2}}, "parameters.lr: 0.003 -> {min: 0.001, max: 0.01}"),
        ({"dropout": [0, 0.1]}, "parameters.dropout: unset -> [0, 0.1]"),
    ],
    ids=["range widened", "choice added", "constant opened", "default opened"],
)
def test_a_larger_space_runs_only_what_is_new(first, change, said):
    sweep, notes = again(first, change, budget={"trials": 6})
    configurations = {str(sorted(({"dropout": 0.0} | trial.params).items())) for trial in sweep.trials}
    assert len(sweep.trials) == len(configurations) == 6
    assert all(trial.in_space for trial in sweep.trials)
    assert f"Changed {said}" in notes


def test_a_space_that_is_narrowed_for_one_run_costs_no_weights(first):
    weights = Path(first.best.checkpoint).read_bytes()
    again(first, {"dim": 24 - first.best.params["dim"]}, keep_checkpoints=1)
    widened, _ = again(first, keep_checkpoints=1)
    assert (widened.best.history, Path(widened.best.checkpoint).read_bytes()) == (first.best.history, weights)


def test_trials_outside_a_narrowed_space_stay_listed_but_idle_and_cannot_win(first):
    other = 24 - first.best.params["dim"]
    sweep, notes = again(first, {"dim": other})
    outside = [trial for trial in sweep.trials if not trial.in_space]
    assert [trial.history for trial in outside] == [t.history for t in first.trials if t.params["dim"] != other]
    assert (sweep.best.params["dim"], sweep.best.state) == (other, "completed")
    assert sweep.best.test_accuracy is not None
    assert "2 trial(s) are outside the space now" in notes


def test_other_resources_change_nothing_else(first):
    sweep, notes = again(first, resources={"max_concurrent": 1})
    assert sweep.trials == first.trials
    assert "Changed resources.max_concurrent: unset -> 1" in notes


@pytest.mark.parametrize(
    ("parameters", "sections", "named"),
    [
        ({}, {"metric": "val_loss"}, "metric: This was val_accuracy and is now val_loss"),
        ({}, {"data": {"seed": 1}}, "data.seed: This was 0 and is now 1"),
        ({"epochs": 4}, {}, "parameters.epochs: This was fixed at 3 and is now 4"),
        ({"lr": {"min": 0.1, "max": 1}}, {}, "parameters.lr: This was fixed at 0.003"),
        ({"batch_size": None}, {}, "parameters.batch_size: This was fixed at 16"),
        ({"dropout": 0.1}, {}, "parameters.dropout: This was fixed at 0 and is now 0.1"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_change_that_spoils_the_comparison_is_refused_with_both_ways_forward(first, parameters, sections, named):
    sections = {**sections, "data": {"path": str(small_folder()), **sections.get("data", {})}}
    before = {file: file.read_bytes() for file in first.folder.rglob("*.s*")}
    with pytest.raises(InputError, match=f"{named}.*restore it to continue.*--set name=NEW_NAME"):
        again(first, parameters, **sections)
    assert {file: file.read_bytes() for file in first.folder.rglob("*.s*")} == before


def test_changed_images_are_refused_with_a_line_that_starts_a_warm_sweep(tmp_path):
    shutil.copytree(small_folder(), tmp_path / "my photos")
    sweep = small_sweep(data={"path": "my photos"}, search={"sampler": "random"})
    run_here(file := write_sweep(tmp_path / "my sweep.yaml", sweep), tmp_path / "runs")
    (tmp_path / "my photos/bag/0.png").unlink()
    run = partial(run_sweep, engine=InProcessEngine(), reporter=Notes(), mirrored=False)
    with pytest.raises(InputError, match="images or their labels have changed") as refusal:
        run(file, tmp_path / "runs", overrides=["budget.trials=2"])
    _, _, path, _, output, *options = shlex.split(str(refusal.value).splitlines()[-1])
    warm = run(path, output, overrides=options[1::2])
    assert (warm.name, len(warm.trials), len(warm.snapshot.record.warm_start_trials)) == ("small-2", 2, 4)
