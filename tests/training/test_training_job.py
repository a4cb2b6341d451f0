from pathlib import Path

import pytest
import safetensors.torch
import torch

from hpo.core.ranking import best_so_far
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


@pytest.mark.parametrize("seconds", [20, 120])
def test_validation_uses_a_sample_except_for_a_record_that_is_cheap_to_check(seconds, clock, tmp_path):
    """A full validation takes 1.1 s."""
    parameters = {"epochs": "auto", "step_seconds": 0.05, "batch_size": 128}
    data = {"dataset": "fashion_mnist_sample", "val_fraction": 0.4}
    done = run_here(witnessed_sweep(tmp_path, parameters, data=data, budget={"time": seconds, "trials": 6}), tmp_path)
    results, ledger = [result for trial in done.trials for result in trial.history], Ledger(done.folder)
    times = [record.finished_at for record in best_so_far(ledger.trials, ledger.sweep.metric)]
    records = [result for time in times for result in results if result["finished_at"] == time]
    assert ("val_images" in records[0]) == (seconds == 20)
    assert seconds == 20 or not any("val_images" in record for record in records)
    samples = [(result["val_images"], 4200 * result["epoch"] / 8) for result in results if "val_images" in result]
    assert samples
    sampled = [result for trial in ledger.trials for result in trial.history if result.sample_size]
    assert all(result.sample_scores[4] == pytest.approx(result.metrics["val_accuracy"], abs=0.05) for result in sampled)
    assert all(0 <= images - max(500, eighth_of_trained) < 129 for images, eighth_of_trained in samples)


def test_without_a_time_budget_results_come_at_whole_epochs_and_nothing_is_averaged(tmp_path):
    done = run_here(small_sweep(budget={"trials": 4}), tmp_path)
    assert [result["epoch"] for result in done.best.history] == [1, 2, 3]
    assert {type(result["epoch"]) for result in done.best.history} == {int}
    paused = next(trial for trial in Ledger(done.folder).trials if trial.state == "paused")
    state = safetensors.torch.load_file(next((done.folder / "trials" / f"{paused.number:04d}").glob("state-*")))
    assert not any(name.startswith("average/") for name in state)
