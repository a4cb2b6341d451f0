"""Several labels for an image, from the table to the report, the export and its predictions."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image
from sklearn import metrics

import hpo
from hpo.cli.commands import evaluate, export, predict
from hpo.core.errors import InputError
from hpo.tracking.pyfunc import _load_pyfunc
from hpo.workflows.refit import refit
from tests.support.backbones import backbone_sweep
from tests.support.sweeps import GARMENTS, InProcessEngine, Notes, garments, run_here, small_sweep

NAMES = sorted(GARMENTS)
TRUTH = np.random.default_rng(0).random((240, 3)) < [0.5, 0.3, 0.2]
SPLITS = np.repeat(["train", "val", "test"], [160, 40, 40])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each garment has its own corner, and is there or not. Noise in the fourth keeps the pictures distinct."""
    root, rows = tmp_path_factory.mktemp("outfits"), ["path,tags,split"]
    for number, has in enumerate(TRUTH):
        corners = [garments(GARMENTS[name], 240)[number] * there for name, there in zip(NAMES, has, strict=True)]
        corners.append(np.random.default_rng(number).integers(0, 64, (7, 7), np.uint8).repeat(4, 0).repeat(4, 1))
        Image.fromarray(np.block([corners[:2], corners[2:]])).save(root / f"{number:03}.png")
        rows.append(f"{number:03}.png,{';'.join(np.compress(has, NAMES))},{SPLITS[number]}")
    (root / "tags.csv").write_text("\n".join(rows))
    return {"path": str(root / "tags.csv"), "columns": {"label": "tags"}, "label_separator": ";", "image_size": 28}


@pytest.fixture(scope="module")
def sweep(data, tmp_path_factory):
    parameters = {"lr": 0.01, "epochs": 5, "precision": "fp32", "class_weights": "balanced", "mixup": 0.1}
    return run_here(small_sweep(parameters, data=data), tmp_path_factory.mktemp("runs"))


def files_of(data, split):
    return [data["path"].replace("tags.csv", f"{number:03}.png") for number in np.flatnonzero(split == SPLITS)]


def test_thresholds_come_from_validation_and_the_test_scores_use_them(data, sweep):
    classifier = hpo.load_model(sweep.folder)
    val, test = (classifier.probabilities(files_of(data, split)).numpy() for split in ("val", "test"))
    assert (sweep.classes, sweep.metric) == (NAMES, "val_average_precision")
    assert 0.6 < sweep.best.value == pytest.approx(metrics.average_precision_score(TRUTH[160:200], val))
    for column, has, threshold in zip(val.T, TRUTH[160:200].T, classifier.thresholds, strict=True):
        assert metrics.f1_score(has, column >= threshold) == max(metrics.f1_score(has, column >= t) for t in column)
    given = [[name in each.labels for name in NAMES] for each in classifier.predict(files_of(data, "test"))]
    assert np.array_equal(given, test >= classifier.thresholds)
    assert sweep.best.test_accuracy == metrics.accuracy_score(TRUTH[200:], given)
    assert sweep.best.test_metrics["f1"] == pytest.approx(metrics.f1_score(TRUTH[200:], given, average="macro"))
    page = (sweep.folder / "report.html").read_text()
    assert "Multi-label scores" in page and f"{classifier.thresholds[0]:.2f}" in page and "Confusion" not in page


def test_the_validation_f1_is_lower_than_with_the_thresholds_that_those_images_chose(data, sweep):
    classifier = hpo.load_model(sweep.folder)
    given = classifier.probabilities(files_of(data, "val")).numpy() >= classifier.thresholds
    best = max(sweep.best.history, key=lambda result: result["val_average_precision"])
    assert 0.4 < best["val_f1"] < metrics.f1_score(TRUTH[160:200], given, average="macro")


def test_the_export_predicts_evaluates_and_serves_all_labels(data, sweep, tmp_path, capsys):
    export(str(sweep.folder), model := tmp_path / "model")
    assert json.loads((model / "model.json").read_text())["thresholds"] == hpo.load_model(sweep.folder).thresholds
    files = files_of(data, "test")
    expected = ["|".join(each.labels) for each in hpo.load_model(model).predict(files)]
    assert {"", "bag|sandal"} <= set(expected)
    capsys.readouterr()
    predict(str(model), files, as_csv=True)
    assert [row["labels"] for row in csv.DictReader(capsys.readouterr().out.splitlines())] == expected
    contents = pandas.DataFrame({"image": [Path(file).read_bytes() for file in files]})
    assert list(_load_pyfunc(str(model)).predict(contents)["labels"]) == expected
    evaluate(str(model), Path(data["path"]).parent, as_json=True)
    scores = json.loads(capsys.readouterr().out)
    assert {name: scores[name] for name in sweep.best.test_metrics} == pytest.approx(sweep.best.test_metrics)


def test_a_refit_keeps_the_winners_thresholds(sweep, tmp_path):
    refit(str(sweep.folder), tmp_path / "all", epochs=1, engine=InProcessEngine(), reporter=Notes(), mirrored=False)
    assert hpo.load_model(tmp_path / "all").thresholds == hpo.load_model(sweep.folder).thresholds


def test_a_linear_probe_learns_them_too(data, tmp_path):
    probe = backbone_sweep({"fit_head": True, "freeze": 1}, data=data, metric="val_auc")
    assert run_here(probe, tmp_path).best.test_metrics["auc"] > 0.8


def test_top_5_accuracy_is_refused(data, tmp_path):
    with pytest.raises(InputError, match="needs one label for each image"):
        run_here(small_sweep(data=data, metric="val_top5_accuracy"), tmp_path)
