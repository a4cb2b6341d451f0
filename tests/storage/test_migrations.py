"""What an earlier release stored still opens, whole, and continues."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image
from ruamel.yaml import YAML

import hpo
from hpo.config.datasets import SAMPLE
from hpo.datasets.decoding import from_array
from hpo.datasets.loading import load
from hpo.datasets.source import Source, no_progress
from hpo.storage.files import sha256_of
from hpo.storage.ledger import FORMAT, Ledger
from hpo.sweep.report_writer import write_sweep_report
from hpo.vision.evaluating import classify_at
from tests.support.sweeps import Notes, as_format_2, run_here, small_folder, small_sweep

FORMATS = Path(__file__).with_name("formats")
KILLED_IN_MIGRATION = """
import os, sqlite3, sys
from pathlib import Path
from hpo.storage.ledger import Ledger

ledger, connect = Ledger(Path(sys.argv[1])), sqlite3.connect

def doomed(*arguments, **options):
    database = connect(*arguments, **options)
    database.execute("PRAGMA cache_size = 1")  # So that uncommitted pages reach the file.
    database.set_trace_callback(lambda statement: statement.startswith(sys.argv[2]) and os.kill(os.getpid(), 9))
    return database

sqlite3.connect = doomed
ledger.write(sweep=ledger.sweep)
"""


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(FORMATS / str(request.param), tmp_path / "stored")


def val_accuracy(model):
    images = load(Source(dataset=SAMPLE, image_size=8))
    rows = images.splits["val"]
    predictions = hpo.load_model(model).predict([from_array(pixels) for pixels in images.pixels[rows]])
    pairs = zip(predictions, images.labels[rows], strict=True)
    return sum(prediction.label == images.classes[label] for prediction, label in pairs) / len(rows)


def test_its_weights_and_its_export_still_reach_their_scores(stored):
    sweep = hpo.open_sweep(stored / "sweep")
    assert {trial.params["model"] for trial in sweep.trials} == {"vit", "resnet", "vgg"}
    for trial in sweep.trials:
        weights = max(sweep.folder.glob(f"trials/{trial.number:04d}/weights-*"))
        assert val_accuracy(weights) == pytest.approx(trial.value, abs=0.003)
    assert val_accuracy(stored / "model") == pytest.approx(sweep.best.value, abs=0.003)
    assert "vgg" in write_sweep_report(sweep).read_text()


def test_each_of_its_trials_continues_where_it_was(stored):
    before, file = hpo.open_sweep(stored / "sweep"), YAML(typ="safe").load(stored / "sweep.yaml")
    file |= {"name": "sweep", "search": {"sampler": "grid", "early_stopping": "none"}}
    after = run_here(file, stored, notes=(notes := Notes()))
    assert {trial.state for trial in before.trials} == {"completed", "paused"}
    assert (after.state, {trial.state for trial in after.trials}) == ("finished", {"completed"})
    for old, new in zip(before.trials, after.trials, strict=True):
        assert new.history[: len(old.history)] == old.history
        assert new.history[-1]["train_loss"] < old.history[0]["train_loss"]
    assert "warning" not in notes


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(FORMATS / "1", tmp_path / "stored")


def format_of(folder):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def status(folder):
    """Without the keys that have been added since format 1's release."""
    shown = json.loads(json.dumps(hpo.open_sweep(folder).to_json()).replace(str(folder.parent), "OUTPUT"))
    assert shown["best"].pop("test_metrics")["accuracy"] == shown["best"]["test_accuracy"]
    assert shown.pop("warnings") == []
    del shown["budget"], shown["best"]["test_intervals"], shown["best"]["files"]
    for fields in (shown["best"], shown["best"]["confirmation"] or {}, *shown["trials"], *shown["replicas"]):
        for name in ("folds", "val_std", "fold", "parent", "user_attrs"):
            fields.pop(name, None)
    return shown


def test_format_1_gives_the_json_that_its_release_gave_before_and_after_migration(format_1):
    folder, released = format_1 / "finished", json.loads((format_1 / "finished.json").read_text())
    untouched = sha256_of(folder)
    assert (status(folder), sha256_of(folder)) == (released, untouched)

    run_here(format_1 / "finished.yaml", format_1, notes=(notes := Notes()))
    assert (status(folder), format_of(folder), "Changed" in notes) == (released, FORMAT, False)
    ledger = Ledger(folder)
    weights = ledger.sweep.metric.best_weights(ledger.trials[released["best"]["number"]].history)
    assert weights.sha256 == sha256_of(Path(hpo.open_sweep(folder).best.checkpoint))
    assert len(ledger.sweep.warm_start_trials) == 2


def test_epochs_that_a_killed_run_of_format_1_had_only_in_its_checkpoints_are_kept(format_1):
    (before,) = hpo.open_sweep(format_1 / "killed").trials
    (after,) = run_here(format_1 / "killed.yaml", format_1, notes=(notes := Notes())).trials
    assert (len(before.history), after.history[:2], after.state) == (2, before.history, "completed")
    assert "warning" not in notes


@pytest.mark.parametrize("statement", ["REPLACE INTO sweep", "REPLACE INTO trials VALUES (3,", "COMMIT"])
def test_a_kill_during_the_migration_leaves_format_1_whole(format_1, statement):
    folder, released = format_1 / "finished", json.loads((format_1 / "finished.json").read_text())
    assert subprocess.run([sys.executable, "-c", KILLED_IN_MIGRATION, folder, statement]).returncode == -9
    assert (status(folder), format_of(folder)) == (released, 1)
    run_here(format_1 / "finished.yaml", format_1)
    assert (status(folder), format_of(folder)) == (released, FORMAT)


def test_a_sweep_of_format_2_keeps_its_split_and_is_told_of_the_copies_in_it(tmp_path):
    photos = shutil.copytree(small_folder(), tmp_path / "photos")
    shutil.copytree(photos / "bag", photos / "bag/again")
    before = run_here(small_sweep(data={"path": str(photos), "duplicates": "keep"}), tmp_path)
    as_format_2(before.folder, began_in_0_1=False)
    for trials in (5, 6):
        after = run_here(small_sweep(data={"path": str(photos)}, budget={"trials": trials}), tmp_path)
        assert (len(after.trials), after.snapshot.record.task.fingerprint) == (
            trials,
            before.snapshot.record.task.fingerprint,
        )
        assert after.warnings[0].startswith("The scores are too high")
    with pytest.raises(hpo.HpoError, match=r"data\.duplicates: This was keep and is now group"):
        run_here(small_sweep(data={"path": str(photos), "duplicates": "group"}), tmp_path)


def test_an_export_of_format_3_knows_its_training_images_even_as_copies(tmp_path):
    """It was trained on 84 of the images of `small_folder`."""
    for path in small_folder().rglob("*.png"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / path.parent.name / path.name)
    for images in (small_folder(), tmp_path):
        found = classify_at(str(FORMATS / "3/garments-model"), images, None, [], no_progress, print)
        assert (found.seen_images, len(found.labels)) == (84, 36)


@pytest.mark.usefixtures("trusted_import")
def test_a_functions_sweep_of_format_2_continues_from_its_checkpoints(tmp_path):
    stored = shutil.copytree(FORMATS / "2", tmp_path / "stored")
    before, after = (
        hpo.open_sweep(stored / "function"),
        run_here(stored / "function.yaml", stored, notes=(notes := Notes())),
    )
    assert [trial.state for trial in before.trials] == ["paused"] * 3
    assert [new.history[: len(old.history)] for old, new in zip(before.trials, after.trials, strict=True)] == [
        t.history for t in before.trials
    ]
    assert [result["steps"] for result in after.best.history] == [1, 2, 3, 4]
    (warning,) = notes.warnings
    assert "are ended after `epochs` reports" in warning


def test_a_sweep_of_format_3_keeps_the_order_that_its_comparisons_in_pairs_gave(tmp_path):
    """Only its best trials' best weights were kept, so by the values alone it could get a winner that has none."""
    folder = shutil.copytree(FORMATS / "3/sweep", tmp_path / "sweep")
    probes = [[{"val": val, "cv_score": cv, "single_pass": True}] for val, cv in ((0.90, 0.93), (0.92, 0.91))]
    lucky_sample = {"val": 0.95, "sample_size": 500, "sample_scores": [0.95] * 5}
    trained = [lucky_sample, {"val": 0.85, "sample_scores": [0.96] * 5}]
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database, database:
        database.execute("DELETE FROM trials WHERE number > 2")
        for number, changes in enumerate([*probes, trained]):
            trial = json.loads(database.execute("SELECT record FROM trials WHERE number = ?", (number,)).fetchone()[0])
            trial["history"] = [
                trial["history"][0] | {"epoch": epoch, "metrics": {"val_accuracy": change.pop("val")}} | change
                for epoch, change in enumerate(changes, start=1)
            ]
            database.execute("UPDATE trials SET record = ? WHERE number = ?", (json.dumps(trial), number))
    for _ in ("as it was stored", "once migrated"):
        ledger = Ledger(folder)
        ranking = ledger.sweep.rank(ledger.trials)
        assert [(t.number, ranking.metric.score(t)) for t in ranking.leaderboard] == [(0, 0.90), (1, 0.92), (2, 0.85)]
        ledger.write(sweep=ledger.sweep)
