"""`evaluate` leaves out what a model has seen, and a warning about a score goes wherever the score goes."""

import csv
import json
import re
import shutil
from statistics import fmean

import pytest
from PIL import Image

from hpo.cli.commands import Split, check, evaluate, export
from hpo.cli.tables import print_summary
from hpo.core.errors import InputError
from hpo.sweep.refit import refit
from tests.support.pictures import save_collages
from tests.support.sweeps import InProcessEngine, Notes, run_here, small_sweep, write_sweep


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Ten patients in each class, with two photos each. One photo is in both classes."""
    paths = [f"{kind}/p{kind}{n}_{view}.png" for kind in "01" for n in range(10) for view in "12"]
    root = save_collages(tmp_path_factory.mktemp("photos"), paths)
    shutil.copy(root / "0/p00_1.png", root / "1/p10_3.png")
    return root


@pytest.fixture(scope="module")
def settings(photos):
    data = {"path": str(photos), "groups": "**/p<group>_*", "class_names": {"0": "cat", "1": "dog"}, "image_size": 28}
    return small_sweep({"epochs": 1}, data=data, budget={"trials": 1})


@pytest.fixture(scope="module")
def sweep(settings, tmp_path_factory):
    return run_here(settings, tmp_path_factory.mktemp("runs"))


@pytest.fixture
def model(sweep, tmp_path):
    export(str(sweep.folder), tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def scores(capsys):
    def run(model, images, **options):
        capsys.readouterr()
        evaluate(str(model), images, as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def paths_by_split(settings, tmp_path, capsys):
    capsys.readouterr()
    check(write_sweep(tmp_path / "sweep.yaml", settings), as_csv=True)
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert list(rows[0]) == ["path", "label", "split", "group"] and len(rows) == 41
    return {split: [row["path"] for row in rows if row["split"] == split] for split in ("train", "val", "test")}


def test_an_export_leaves_out_its_training_images_and_knows_its_class_names(model, photos, paths_by_split, scores):
    train, val, test = map(len, paths_by_split.values())
    found = scores(model, photos)
    assert (found["images"], found["seen_images"], set(found["classes"])) == (val + test, train, {"cat", "dog"})
    assert f"{val} of the scored images were in the validation split" in " ".join(found["warnings"])
    for options in ({"overrides": ["data.duplicates=keep"]}, {"split": Split.TRAIN}):
        found = scores(model, photos, **options)
        assert found["images"] == 41 and "too high" in found["warnings"][0]


def test_edited_copies_and_new_photos_of_a_known_patient_are_left_out(model, paths_by_split, scores, tmp_path):
    patient = paths_by_split["train"][5].rpartition("/")[2].partition("_")[0]
    names = [f"cat/{patient}_9.png", *(f"{kind}/p9{kind}_{n}.png" for kind in ("cat", "dog") for n in range(3))]
    new = save_collages(tmp_path / "new", names, seed=1)
    Image.open(paths_by_split["train"][-1]).rotate(180).resize((50, 70)).save(new / "dog/p8_1.jpg")
    found = scores(model, new, overrides=["data.groups='**/p<group>_*'"])
    assert (found["images"], found["seen_images"], len(found["warnings"])) == (6, 2, 1)


def test_a_refit_has_seen_every_image(sweep, photos, scores, tmp_path):
    refit(str(sweep.folder), tmp_path / "all", engine=InProcessEngine(), reporter=Notes(), mirrored=False)
    with pytest.raises(InputError, match="41 of the 41 images are among those that the model was trained on"):
        scores(tmp_path / "all", photos)


def test_a_model_without_the_record_says_so_and_a_damaged_record_is_refused(model, photos, scores):
    record = model / "split.safetensors"
    record.write_bytes(record.read_bytes()[:-50] + bytes(range(50)))
    with pytest.raises(InputError, match=r"split\.safetensors is damaged"):
        scores(model, photos)
    record.unlink()
    assert "any images that it was trained on are scored too" in scores(model, photos)["warnings"][0]


def test_conflicting_labels_are_mentioned_wherever_the_score_is(sweep, model, photos, scores, tmp_path, capsys):
    print_summary(sweep)
    export(str(model), tmp_path / "again")
    texts = [
        *capsys.readouterr(),
        json.dumps(sweep.to_json()),
        (sweep.folder / "report.html").read_text(),
        (tmp_path / "again/model.json").read_text(),
        (tmp_path / "again/README.md").read_text(),
        json.dumps(scores(model, photos)),
    ]
    assert all("carry different labels, in 2 files" in text for text in texts)


def test_a_sweeps_own_rows_give_its_scores_and_its_intervals_count_patients(
    sweep, model, paths_by_split, scores, capsys
):
    capsys.readouterr()
    evaluate(str(sweep.folder), as_csv=True)
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert list(rows[0]) == ["path", "split", "label", "predicted", "probability"]
    for split, accuracy in (("val", sweep.best.value), ("test", sweep.best.test_accuracy)):
        own = [row for row in rows if row["split"] == split]
        assert [row["path"] for row in own] == paths_by_split[split]
        assert fmean(row["label"] == row["predicted"] for row in own) == accuracy
    assert tuple(scores(sweep.folder, None)["accuracy_interval"]) == sweep.best.test_interval
    evaluate(str(sweep.folder))
    print_summary(sweep)
    assert re.search(r"(?s)Confusion matrix.* 2 dog.*was cut from the training images", capsys.readouterr().out)
    with pytest.raises(InputError, match="is not a sweep"):
        scores(model, None)
