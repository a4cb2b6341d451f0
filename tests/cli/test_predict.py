"""`predict` and `evaluate`, on a model whose scores are not perfect."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from sklearn import metrics

import hpo
from hpo.cli.commands import Split, evaluate, predict
from hpo.core.errors import InputError
from tests.support.pictures import class_folders
from tests.support.sweeps import run_here, small_sweep

CLASSES = ["=a", "b", "c"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    counts = {f"{split}/{name}": 8 for name in CLASSES for split in ("train", "test")}
    return class_folders(tmp_path_factory.mktemp("photos"), counts)


@pytest.fixture(scope="module")
def sweep(photos, tmp_path_factory):
    return run_here(small_sweep({"lr": 0.01}, data={"path": str(photos)}), tmp_path_factory.mktemp("runs"))


@pytest.fixture
def new(photos, tmp_path):
    shutil.copytree(photos / "test", tmp_path / "new")
    (tmp_path / "new/b/broken.jpg").write_text("no image")
    return tmp_path / "new"


@pytest.fixture
def printed(sweep, capsys):
    def run(command, *arguments, **options):
        capsys.readouterr()
        command(str(sweep.folder), *arguments, **options)
        return capsys.readouterr()

    return run


def test_a_folder_gives_a_row_for_each_image_in_every_form_and_names_a_corrupt_one(sweep, new, printed):
    out, err = printed(predict, [str(new)], as_json=True, top=2)
    rows, files = json.loads(out), sorted(map(str, new.glob("*/*.png")))
    assert [row["path"] for row in rows] == files and "broken.jpg is not a JPEG" in err
    values, indices = hpo.load_model(sweep.folder).probabilities(files).topk(2)
    assert [[each["label"] for each in row["top"]] for row in rows] == [[CLASSES[i] for i in two] for two in indices]
    assert [each["probability"] for row in rows for each in row["top"]] == pytest.approx(values.flatten().tolist())
    assert all(row["top"][0] == {"label": row["label"], "probability": row["probability"]} for row in rows)

    table = list(csv.DictReader(printed(predict, [str(new)], as_csv=True, top=9).out.splitlines()))
    assert ",".join(table[0]) == "path,label,probability,label_2,probability_2,label_3,probability_3,unfamiliar"
    assert sorted(table[0][name] for name in ("label", "label_2", "label_3")) == ["'=a", "b", "c"]
    assert printed(predict, files[:1]).out == f"{files[0]}\t{rows[0]['label']}\t{rows[0]['probability']:.1%}\n"


def test_a_corrupt_file_that_was_named_is_an_error_after_the_other_predictions(new, printed, capsys):
    with pytest.raises(InputError, match=r"broken\.jpg is not"):
        printed(predict, [str(new / "b/broken.jpg"), str(new / "b/0.png")])
    assert capsys.readouterr().out.startswith(f"{new}/b/0.png\t")


def test_the_sweeps_test_images_give_the_sweeps_figures_in_any_layout(photos, sweep, new, printed):
    (new / "answers.txt").write_text(
        "".join(f"{file.parent.name}/{file.name} {file.parent.name.upper()}\n" for file in new.glob("*/*"))
    )
    for path in (photos, photos / "test", new, new / "answers.txt"):
        scores = json.loads(printed(evaluate, path, as_json=True).out)
        assert (scores["images"], scores["accuracy"]) == (24, sweep.best.test_accuracy)
        assert {name: scores[name] for name in sweep.best.test_metrics} == pytest.approx(sweep.best.test_metrics)
    files = sorted(new.glob("*/*.png"))
    predicted = [each.label for each in hpo.load_model(sweep.folder).predict(files)]
    recalls = metrics.recall_score([file.parent.name for file in files], predicted, average=None)
    assert [scores["classes"][name]["recall"] for name in CLASSES] == list(recalls) != [1, 1, 1]
    assert f"accuracy           {sweep.best.test_accuracy:.4f}" in printed(evaluate, photos).out


def test_an_undefined_auc_is_not_printed_as_a_number(new, printed):
    for name in ("=a", "c"):
        shutil.rmtree(new / name)
    assert json.loads(printed(evaluate, new, as_json=True).out)["auc"] is None
    assert "auc                undefined" in printed(evaluate, new).out


def test_a_metric_that_the_validation_split_cannot_define_is_refused(tmp_path):
    photos = class_folders(tmp_path / "photos", {"train/a": 8, "train/b": 8, "val/a": 4})
    with pytest.raises(InputError, match="val_auc is undefined"):
        run_here(small_sweep(data={"path": str(photos)}, metric="val_auc"), tmp_path)


def test_unknown_classes_are_pointed_out(new, printed):
    (new / "c").rename(new / "d")
    scores = json.loads(printed(evaluate, new, as_json=True).out)
    assert scores["images"] == 16 and "8 label(s) are left out of the scores" in scores["warnings"][0]
    with pytest.raises(InputError, match="has no test split of its own"):
        printed(evaluate, new, split=Split.TEST)
    with pytest.raises(InputError, match="have the classes x, y, and the model =a, b, c"):
        printed(evaluate, class_folders(new.parent / "other", {"x": 2, "y": 2}))


def test_each_image_gets_a_heat_map_of_its_own_and_a_blank_one_is_unfamiliar(new, printed):
    Image.new("L", (28, 28)).save(new / "b/black.png")
    files = [str(new / name) for name in ("b/0.png", "c/0.png", "b/black.png")]
    rows = json.loads(printed(predict, files, as_json=True, explain=new / "b").out)
    assert [Path(row["heat_map"]).name for row in rows] == ["0.heat.png", "0.heat-2.png", "black.heat.png"]
    assert {Image.open(row["heat_map"]).size for row in rows} == {(224, 224)}
    assert [row["unfamiliar"] for row in rows] == [False, False, True]
    assert printed(predict, files[2:]).out.endswith("%\tunfamiliar\n")
