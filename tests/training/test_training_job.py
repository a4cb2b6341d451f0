from pathlib import Path

import pytest
import safetensors.torch
import torch

from hpo.storage.ledger import Ledger
from tests.support.sweeps import curves, run_here, small_sweep, witnessed_sweep


def one_long_epoch(home):
    """21 steps of 50 s. The validation and the test take 5 more each."""
    parameters = {"epochs": 1, "step_seconds": 50, "batch_size": 4, "augmentation": "crop_flip"}
    return witnessed_sweep(home, parameters, budget={"trials": 1})


@pytest.mark.parametrize("damaged", [False, True])
def test_a_kill_in_a_long_epoch_costs_under_five_minutes_and_changes_no_bit(damaged, clock, tmp_path):
    whole = run_here(one_long_epoch(tmp_path), tmp_path / "whole")
    uninterrupted_seconds = clock.seconds

    (tmp_path / "fuse").write_text("18")
    with pytest.raises(GeneratorExit):
        run_here(one_long_epoch(tmp_path), tmp_path)
    (snapshot,) = tmp_path.glob("small/trials/*/snapshot-*")
    if damaged:  # The epoch then starts again.
        snapshot.write_bytes(snapshot.read_bytes()[:-8] + bytes(range(8)))
    resumed = run_here(one_long_epoch(tmp_path), tmp_path)

    lost_seconds = clock.seconds - 2 * uninterrupted_seconds
    assert lost_seconds == pytest.approx(900 if damaged else 150, abs=1)
    assert curves(resumed) == curves(whole)
    weights = (safetensors.torch.load(Path(sweep.best.checkpoint).read_bytes()) for sweep in (resumed, whole))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not snapshot.exists()


def test_all_results_of_a_large_validation_split_are_on_the_same_sample(clock, tmp_path):
    parameters = {"epochs": "auto", "step_seconds": 0.05, "batch_size": 128}
    data = {"dataset": "fashion_mnist_sample", "val_fraction": 0.4}
    done = run_here(witnessed_sweep(tmp_path, parameters, data=data, budget={"time": 20, "trials": 3}), tmp_path)
    results = [result for trial in Ledger(done.folder).trials for result in trial.history]
    assert len(results) > 3
    assert {(result.sample_size, result.metrics["val_images"], result.margin) for result in results} == {
        (2000, 2000, 0)
    }


def test_without_a_time_budget_results_come_at_whole_epochs_and_nothing_is_averaged(tmp_path):
    done = run_here(small_sweep(budget={"trials": 4}), tmp_path)
    assert [result["epoch"] for result in done.best.history] == [1, 2, 3]
    assert {type(result["epoch"]) for result in done.best.history} == {int}
    paused = next(trial for trial in Ledger(done.folder).trials if trial.state == "paused")
    state = safetensors.torch.load_file(next((done.folder / "trials" / f"{paused.number:04d}").glob("state-*")))
    assert not any(name.startswith("average/") for name in state)
