"""A rule or int8 changes a model's answers. Every form of the export gives the new ones, and the score is theirs."""

import json
import re
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas
import pytest
import torch
from PIL import Image

import hpo
from hpo.cli.commands import export, predict
from hpo.core.errors import InputError
from hpo.inference.onnx_file import open_session
from tests.support.backbones import backbone_sweep
from tests.support.sweeps import garments, run_here, small_sweep

ALIKE = {"coat": 4, "pullover": 2, "shirt": 6}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("alike")
    for name, label in ALIKE.items():
        (root / name).mkdir()
        for index, pixels in enumerate(garments(label, 150)):
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def sweep(photos, tmp_path_factory):
    data = {"path": str(photos), "val_fraction": 0.3}
    settings = small_sweep({"lr": 2e-3, "epochs": 15, "dim": 64}, data=data, budget={"trials": 1})
    return run_here(settings, tmp_path_factory.mktemp("runs"))


def described(folder):
    return json.loads((folder / "model.json").read_text())


@pytest.mark.parametrize(
    ("format", "options"),
    [("onnx", {"recall": ("Shirt", 0.9), "int8": True}), ("pt2", {"accuracy": 0.58})],
    ids=["recall", "accuracy"],
)
def test_every_form_follows_the_rule_and_has_its_score(format, options, sweep, tmp_path, capsys):
    model = hpo.export(sweep, tmp_path / "model", format=format, **options)
    usual = hpo.evaluate(sweep).predictions
    files = list(usual["path"])
    expected = [(each.label, bool(each.unsure)) for each in hpo.load_model(model).predict(files)]
    assert expected != [(label, False) for label in usual["predicted"]]

    capsys.readouterr()
    predict(str(model), files, as_json=True)
    assert [(row["label"], row.get("unsure", False)) for row in json.loads(capsys.readouterr().out)] == expected
    contents = pandas.DataFrame({"image": [Path(file).read_bytes() for file in files]})
    served = mlflow.pyfunc.load_model(str(model)).predict(contents).to_dict("records")
    assert [(row["label"], row.get("unsure", False)) for row in served] == expected
    pixels = np.float32([[Image.open(file)] for file in files])
    if format == "onnx":
        session = open_session(model / "model.onnx")
        answers = [np.concatenate(session.run(["label", "unsure"], {"pixels": [each]})) for each in pixels]
    else:
        answers = zip(*torch.export.load(model / "model.pt2").module()(torch.from_numpy(pixels))[1:], strict=True)
    assert [(sweep.classes[label], bool(unsure)) for label, unsure in answers] == expected

    scores = hpo.evaluate(model, usual[["path", "label"]], settings={"data.duplicates": "keep"})
    accuracy = np.mean([label == truth for (label, _), truth in zip(expected, usual["label"], strict=True)])
    assert scores.metrics["accuracy"] == described(model)["training"]["test"]["metrics"]["accuracy"] == accuracy
    card = (model / "README.md").read_text()
    assert f"| accuracy | {accuracy:.4f} |" in card and described(model)["outcomes"]["test"]["summary"] in card

    again = hpo.export(model, tmp_path / "again")
    assert [(each.label, bool(each.unsure)) for each in hpo.load_model(again).predict(files)] == expected
    assert described(again)["outcomes"] == described(model)["outcomes"]
    if format == "onnx":
        assert f"has {(model / 'model.onnx').stat().st_size / 1e6:.3g} MB" in card
        (again / "model.onnx").write_bytes(b"another")
        with pytest.raises(InputError, match="missing or damaged"):
            hpo.load_model(again)


def test_the_test_split_does_not_move_the_threshold(sweep, tmp_path, capsys):
    export(str(sweep.folder), tmp_path / "model", recall=["shirt, coat=0.9"])
    assert re.search(r"Held out +\d+ of 90 .* false alarms .*\nTest +\d+ of 44 ", capsys.readouterr().out)
    val = hpo.evaluate(sweep, split="val").predictions.query("label != 'pullover'")
    scores = hpo.load_model(sweep).probabilities(list(val["path"]))[:, [0, 2]].sum(dim=1).sort().values
    # Of 90 images, at most 3 lie among the lowest tenth with a chance of 1.7%.
    assert described(tmp_path / "model")["decision"]["threshold"] == pytest.approx(float(scores[3]), rel=1e-4)


@pytest.mark.parametrize(("head", "positives", "has_seen_val"), [("ridge", 128, True), ("logistic", 22, False)])
def test_a_refitted_head_is_cross_validated_or_else_shipped_as_it_was_validated(
    head, positives, has_seen_val, photos, tmp_path
):
    probe = {"freeze": 1, "fit_head": True, "refit_head": True, "head": head}
    sweep = run_here(backbone_sweep(probe, data={"path": str(photos)}, budget={"trials": 1}), tmp_path)
    found = described(model := hpo.export(sweep, tmp_path / "model", recall=("shirt", 0.8)))
    assert (found["outcomes"]["held_out"]["positives"], found["config"]["refit_head"]) == (positives, has_seen_val)
    val = hpo.evaluate(sweep, split="val").predictions
    highest = hpo.load_model(model).probabilities(list(val["path"])).amax(dim=1)
    assert np.allclose(highest, val["probability"], atol=1e-4) != has_seen_val


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"recall": ["shirt=0.999"]},
            r"needs 2,995 held-out images of shirt, .* there are 45\. Those can promise 0\.935",
        ),
        ({"recall": ["shirts=0.9"]}, "no class 'shirts'. Did you mean 'shirt'"),
        ({"recall": ["shirt=98"]}, "such as 0.98 for 98%"),
        ({"recall": ["shirt"]}, "such as Crack,Break=0.98"),
        ({"recall": ["shirt,coat,pullover=0.9"]}, "names every class"),
        ({"recall": ["shirt=0.9"], "accuracy": 0.9}, "not both"),
        ({"int8": True, "format": "pt2"}, "only as ONNX"),
    ],
)
def test_what_cannot_be_promised_is_refused_and_nothing_is_written(options, message, sweep, tmp_path):
    with pytest.raises(InputError, match=message):
        export(str(sweep.folder), tmp_path / "model", **options)
    assert not (tmp_path / "model").exists()


def test_without_its_images_a_model_gets_no_threshold_and_int8_no_score(sweep, tmp_path):
    plain = hpo.export(sweep, tmp_path / "plain")
    with pytest.raises(InputError, match="not exported straight from its sweep"):
        hpo.export(plain, tmp_path / "model", accuracy=0.5)
    found = described(hpo.export(plain, tmp_path / "model", int8=True))
    assert found["training"]["test"] is None and "no score of its own" in found["warnings"][-1]


def test_a_served_export_gives_the_top_classes_and_a_corrupt_image_fails_only_its_row(sweep, photos, tmp_path):
    shutil.move(hpo.export(sweep, tmp_path / "model"), tmp_path / "moved")
    good = (photos / "coat/0.png").read_bytes()
    model, images = mlflow.pyfunc.load_model(str(tmp_path / "moved")), pandas.DataFrame({"image": [good[:60], good]})
    bad, found = model.predict(images, params={"top": 2}).to_dict("records")
    assert (bad["label"], bad["probability"], found["error"]) == (None, None, None) and "cannot be read" in bad["error"]
    assert len(found["top"]) == 2 and found["top"][0] == {"label": found["label"], "probability": found["probability"]}
