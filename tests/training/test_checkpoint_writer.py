import threading
from pathlib import Path

import pytest

from hpo.storage.ledger import Ledger
from hpo.storage.transfer import CheckpointActor
from hpo.training import host_copy
from tests.support.sweeps import Notes, curves, run_here, witnessed_sweep


def sweep(home, parameters=None, **settings):
    """An epoch has 6 steps and 2 batches of validation, and takes 8 s."""
    own = {"epochs": 10, "step_seconds": 1, "lr": 0.01, **(parameters or {})}
    return witnessed_sweep(home, own, search={"early_stopping": "none"}, **{"budget": {"trials": 1}, **settings})


@pytest.fixture
def saves(monkeypatch, tmp_path):
    """The files of each checkpoint. None is saved once the fuse has ended the run, as none would after a kill."""
    seen, save, fuse = [], CheckpointActor.save, tmp_path / "fuse"

    def recorded(self, trial, attempt, progress, files):
        if not (fuse.exists() and fuse.read_text() == "0"):
            seen.append(sorted(files))
            return save(self, trial, attempt, progress, files)
        return progress.history

    monkeypatch.setattr(CheckpointActor, "save", recorded)
    return seen


def test_training_goes_on_while_a_checkpoint_is_hashed_and_sent(tmp_path, monkeypatch):
    events, next_epoch, fill_in = [], threading.Event(), host_copy.fill_in_checksum

    def held_up(content):
        events.append(next_epoch.wait(10))
        fill_in(content)

    monkeypatch.setattr(host_copy, "fill_in_checksum", held_up)
    monkeypatch.setattr(
        "hpo.training.training_job.TrainingJob._log", lambda _, epoch, event: epoch == 2 and next_epoch.set()
    )
    assert len(run_here(sweep(tmp_path, {"epochs": 2, "step_seconds": 0}), tmp_path).best.history) == 2
    assert events[0]


def test_spaced_checkpoints_give_the_same_results_and_the_same_best_weights(saves, clock, tmp_path):
    usual = run_here(sweep(tmp_path), tmp_path / "usual")
    assert len(saves) == 10
    saves.clear()
    spaced = run_here(sweep(tmp_path, checkpoint_interval="35s"), tmp_path)
    assert [files[0] for files in saves] == [f"state-{number:04d}.safetensors" for number in (4, 8, 10)]
    assert curves(spaced) == curves(usual)
    assert Path(spaced.best.checkpoint).read_bytes() == Path(usual.best.checkpoint).read_bytes()
    assert spaced.best.test_accuracy == usual.best.test_accuracy
    best = Ledger(spaced.folder).sweep.metric.best_checkpoint(Ledger(spaced.folder).trials[0].history)
    assert best.state is None, "the best weights came from between two checkpoints"


def test_a_kill_loses_the_results_since_the_last_checkpoint_and_the_interval_may_then_change(saves, clock, tmp_path):
    whole = run_here(sweep(tmp_path), tmp_path / "whole")
    (tmp_path / "fuse").write_text("45")  # In the eighth epoch.
    with pytest.raises(GeneratorExit):
        run_here(sweep(tmp_path, checkpoint_interval=35), tmp_path)
    (tmp_path / "fuse").unlink()
    resumed = run_here(sweep(tmp_path), tmp_path, notes=(notes := Notes()))
    assert "4 finished epochs" in notes
    assert "Changed checkpoint_interval: 35.0 -> 0" in notes
    assert curves(resumed) == curves(whole)


def test_a_trial_that_diverges_keeps_the_results_that_were_not_written_yet(clock, tmp_path):
    written = sweep(tmp_path, {"fault": "nan_later"}, checkpoint_interval="1h", budget={"trials": 1, "time": "1h"})
    best = run_here(written, tmp_path).best
    assert [result["epoch"] for result in best.history] == [1]
    assert best.test_accuracy is not None


def test_a_longer_interval_spaces_snapshots_out_too(clock, tmp_path, monkeypatch):
    times = []
    monkeypatch.setattr("hpo.storage.transfer.CheckpointClient.begin_snapshot", lambda *_: times.append(clock.seconds))
    run_here(sweep(tmp_path, {"epochs": 1, "step_seconds": 50, "batch_size": 4}, checkpoint_interval="5m"), tmp_path)
    assert times == pytest.approx([300, 600, 900], abs=1)
