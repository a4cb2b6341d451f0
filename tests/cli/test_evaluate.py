"""`evaluate` leaves out what a model has seen, and a warning about a score goes wherever the score goes."""

import csv
import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import safetensors.numpy
from PIL import Image, ImageOps

from hpo.cli.commands import Split, check, evaluate, export
from hpo.core.errors import InputError
from hpo.datasets.split_record import SplitRecord
from hpo.display.tables import print_summary
from hpo.workflows.refit import refit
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
        assert found["images"] == 41 and "are therefore too high" in " ".join(found["warnings"])


def test_edited_copies_and_new_photos_of_a_known_patient_are_left_out(sweep, model, paths_by_split, scores, tmp_path):
    patient = paths_by_split["train"][5].rpartition("/")[2].partition("_")[0]
    names = [f"cat/{patient}_9.png", *(f"{kind}/p9{kind}_{n}.png" for kind in ("cat", "dog") for n in range(3))]
    new = save_collages(tmp_path / "new", names, seed=1)
    Image.open(paths_by_split["train"][-1]).rotate(180).resize((50, 70)).save(new / "dog/p8_1.jpg")
    for overrides in ([], ["data.groups='**/p<group>_*'"]):
        found = scores(sweep.folder, new, overrides=overrides)
        assert (found["images"], found["seen_images"], len(found["warnings"])) == (6, 2, 1)
        found = scores(model, new, overrides=overrides)
        assert found["seen_images"] == 1 and "an export does not name them" in found["warnings"][0]
    (new / "cat/p9cat_0.png").rename(new / "cat/nobody.png")
    assert "1 of these images have none" in scores(sweep.folder, new)["warnings"][0]


def test_an_export_holds_nothing_that_was_made_from_a_name(settings, photos, sweep, model, tmp_path):
    """So other names, for the same pictures in the same groups, give the same file."""
    for file in photos.glob("*/*"):
        (folder := tmp_path / "renamed" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.name.replace("p", "pMRN", 1))
    renamed = run_here(settings | {"data": settings["data"] | {"path": str(tmp_path / "renamed")}}, tmp_path / "runs")
    export(str(renamed.folder), tmp_path / "other")

    def content(folder):
        record = SplitRecord.read(folder / "split.safetensors")
        arrays = safetensors.numpy.load_file(folder / "split.safetensors")
        return {name: array.tolist() for name, array in arrays.items()}, list(record.group_patterns)

    assert content(renamed.folder) != content(sweep.folder)
    assert content(tmp_path / "other") == content(model) and content(model)[1] == []


def test_whether_an_image_is_seen_does_not_depend_on_the_files_beside_it(sweep, paths_by_split, capsys, tmp_path):
    trained = next(Path(path) for path in paths_by_split["train"][1:] if Path(path).parent.name == "0")
    new = save_collages(tmp_path / "new", ["cat/p90_1.png", "dog/p91_1.png"], seed=1)
    picture = Image.open(trained)
    picture.save(new / "cat/p92_1.jpg")
    ImageOps.mirror(picture).save(new / "dog/p93_1.png")  # A lookalike with another label.

    def scored():
        capsys.readouterr()
        evaluate(str(sweep.folder), new, as_csv=True)
        return {Path(row["path"]).stem for row in csv.DictReader(capsys.readouterr().out.splitlines())}

    assert scored() == {"p90_1", "p91_1", "p93_1"}
    picture.save(new / "cat/p90_2.png")  # It would tie p90_1 to the training image.
    for quality in range(20, 90):  # So many versions would pass for a class under a fixed camera.
        picture.save(new / f"cat/p8{quality}_1.jpg", quality=quality)
    assert scored() == {"p90_1", "p91_1", "p93_1"}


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
