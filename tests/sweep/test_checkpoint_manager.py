"""Checkpoints that are damaged, or ahead of the ledger."""

import shutil

import pytest

from hpo import load_model
from tests.support.sweeps import Notes, curves, run_here, small_sweep


def sweep():
    return small_sweep({"epochs": 9}, budget={"trials": 1}, search={"early_stopping": "asha"}, metric="val_loss")


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return run_here(sweep(), tmp_path_factory.mktemp("calm"))


def truncate(file):
    file.write_bytes(file.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("damaged", "said"),
    [("state-0003*", "falls back to epoch 2"), ("state-*", "starts again"), ("weights-*", "starts again")],
)
def test_a_truncated_checkpoint_costs_time_but_changes_no_result(calm, tmp_path, damaged, said):
    for file in run_here(sweep(), tmp_path, jobs=2).folder.glob(f"trials/0000/{damaged}"):
        truncate(file)
    assert curves(run_here(sweep(), tmp_path, notes=(notes := Notes()))) == curves(calm)
    assert f"The checkpoint of trial 0 is missing or damaged, so the trial {said}." in notes


def test_checkpoints_that_the_ledger_lacks_are_adopted(calm, tmp_path):
    ledger = run_here(sweep(), tmp_path, jobs=1).folder / "ledger.sqlite"
    behind, ahead = ledger.read_bytes(), run_here(sweep(), tmp_path, jobs=1)
    ledger.write_bytes(behind)
    finished = run_here(sweep(), tmp_path)
    assert finished.trials[0].history[:3] == ahead.trials[0].history  # With their timestamps: not trained again.
    assert curves(finished) == curves(calm)


def test_the_checkpoints_of_another_sweep_are_not_adopted(calm, tmp_path):
    own, other = run_here(sweep(), tmp_path / "own", jobs=1), run_here(sweep(), tmp_path / "other", jobs=2)
    shutil.copytree(other.folder / "trials", own.folder / "trials", dirs_exist_ok=True)
    finished = run_here(sweep(), tmp_path / "own")
    assert finished.trials[0].history[2]["finished_at"] > other.trials[0].history[2]["finished_at"]
    assert curves(finished) == curves(calm)


def test_a_checkpoint_with_changed_bytes_is_noticed_by_its_digest(calm, tmp_path):
    file = next(run_here(sweep(), tmp_path, jobs=2).folder.glob("trials/0000/state-0003*"))
    file.write_bytes(file.read_bytes()[:-4000] + bytes(4000))
    assert curves(run_here(sweep(), tmp_path, notes=(notes := Notes()))) == curves(calm)
    assert "falls back to epoch 2" in notes


def test_a_winner_whose_weights_are_damaged_is_trained_again(calm, tmp_path):
    truncate(next(run_here(sweep(), tmp_path).folder.glob("trials/0000/weights-*")))
    mended = run_here(sweep(), tmp_path)
    assert mended.best.test_accuracy == calm.best.test_accuracy
    assert load_model(mended.folder).classes == calm.classes
