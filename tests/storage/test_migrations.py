"""What an earlier release stored still opens, whole, and continues."""

import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import hpo
from hpo.results.report.page import write_report
from hpo.storage.ledger import FORMAT
from hpo.vision.data.decoding import from_array
from hpo.vision.data.loading import load
from hpo.vision.data.source import SAMPLE, Source
from tests.support.sweeps import Notes, run_here

FORMATS = Path(__file__).with_name("formats")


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
    assert "vgg" in write_report(sweep).read_text()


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
