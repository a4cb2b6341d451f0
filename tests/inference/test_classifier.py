import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import hpo
from hpo.core.errors import InputError
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from tests.support.sweeps import garments, run_here, small_sweep

COUNTS = {"coat": (4, 30), "pullover": (2, 60), "shirt": (6, 180)}
"""Classes that are easily confused, so that no score is perfect."""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for name, (label, count) in COUNTS.items():
        (root / name).mkdir()
        for number, pixels in enumerate(garments(label, count)):
            Image.fromarray(pixels).save(root / name / f"{number:03}.png")
    return root


def train(photos, output, metric="val_f1", **parameters):
    settings = {"lr": 3e-3, "epochs": 5, "precision": "fp32", "class_weights": "balanced", **parameters}
    return run_here(small_sweep(settings, data={"path": str(photos)}, metric=metric), output)


def files_of(photos, split):
    files = sorted(photos.glob("*/*.png"))
    return [files[row] for row in load(Source(path=photos)).splits[split]]


@pytest.fixture(scope="module")
def sweep(photos, tmp_path_factory):
    return train(photos, tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def classifier(sweep):
    return hpo.load_model(sweep.folder)


def test_predictions_reproduce_the_recorded_test_accuracy(photos, sweep, classifier):
    files = files_of(photos, "test")
    labels = [prediction.label for prediction in classifier.predict(files)]
    assert 0 < metrics.accuracy_score([file.parent.name for file in files], labels) == sweep.best.test_accuracy < 1


@pytest.mark.parametrize("metric", ["val_balanced_accuracy", "val_f1", "val_loss", "val_auc"])
def test_each_metric_for_imbalance_is_scikit_learns(metric, photos, tmp_path):
    sweep, files = train(photos, tmp_path, metric), files_of(photos, "val")
    classifier, truth = hpo.load_model(sweep.folder), [file.parent.name for file in files]
    labels = [prediction.label for prediction in classifier.predict(files)]
    uncalibrated = (classifier.probabilities(files).log() * classifier.module[-1].temperature).softmax(dim=1).numpy()
    expected = {
        "val_balanced_accuracy": metrics.balanced_accuracy_score(truth, labels),
        "val_f1": metrics.f1_score(truth, labels, average="macro"),
        "val_loss": metrics.log_loss(truth, uncalibrated),
        "val_auc": metrics.roc_auc_score(truth, uncalibrated, multi_class="ovr"),
    }
    scores = [epoch[metric] for epoch in sweep.best.history]
    assert sweep.best.value == (min if metric == "val_loss" else max)(scores)
    assert sweep.best.value == pytest.approx(expected[metric], rel=1e-4)


def test_class_weights_give_rare_classes_a_voice(photos, classifier, tmp_path):
    unweighted, files = hpo.load_model(train(photos, tmp_path, class_weights="none").folder), files_of(photos, "test")
    rare = [model.probabilities(files)[:, 0].mean() for model in (unweighted, classifier)]
    assert rare[0] < 0.2 < rare[1]


def test_a_picture_may_be_a_path_its_content_or_an_image(photos, classifier):
    file = photos / "coat/000.png"
    rows = classifier.probabilities(iter([file, str(file), file.read_bytes(), Image.open(file).convert("RGB")]))
    torch.testing.assert_close(rows, classifier.probabilities(file).expand(4, 3))
    assert classifier.predict([]) == []


def test_more_images_than_a_batch_keep_their_order(photos, classifier):
    files = sorted(photos.glob("*/*.png"))[::2]
    torch.testing.assert_close(classifier.probabilities(files), classifier.probabilities(files[::-1]).flip(0))


def test_the_callers_image_is_left_as_it_was(classifier, tmp_path):
    Image.fromarray(np.kron(garments(4, 1)[0], np.ones((20, 20), np.uint8))).save(tmp_path / "large.jpg")
    classifier.predict(image := Image.open(tmp_path / "large.jpg"))
    assert image.size == (560, 560)


def test_what_is_no_image_is_named(classifier, tmp_path):
    (tmp_path / "notes.jpg").write_text("words")
    faults = {"notes.jpg": "notes.jpg is not a JPEG", "gone.png": "gone.png cannot be read", "empty": "holds no images"}
    (tmp_path / "empty").mkdir()
    for name, message in faults.items():
        with pytest.raises(InputError, match=message):
            classifier.predict(tmp_path / name)
