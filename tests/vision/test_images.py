"""Groups that the paths name are used without a key for them, and a doubt about them goes with the score."""

import json

import pytest
from PIL import Image

import hpo
from hpo.display.tables import print_summary
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.pictures import save_collages
from tests.support.sweeps import Notes, as_format_3, run_here, small_sweep


def sweep_of(photos, trials=1, **data):
    return small_sweep({"epochs": 1}, data={"path": str(photos), "image_size": 28, **data}, budget={"trials": trials})


def splits_of_patients(settings):
    task = make_plan(*read_sweep(settings, ()), Notes()).task
    return {(row["path"].rpartition("_")[0], row["split"]) for row in task.inventory.rows(task.images.label_of)}


@pytest.fixture
def patients(tmp_path):
    paths = [f"{kind}/patient{kind}{n}_{view}.png" for kind in "12" for n in range(10) for view in range(3)]
    return save_collages(tmp_path / "photos", paths)


def test_a_sweep_file_without_the_key_keeps_each_patient_in_one_split(patients, tmp_path):
    assert len(splits_of_patients(sweep_of(patients))) == 20 < len(splits_of_patients(sweep_of(patients, groups=[])))
    run_here(sweep_of(patients), tmp_path)
    sweep = run_here(sweep_of(patients, trials=2), tmp_path)
    assert len(sweep.trials) == 2 and hpo.evaluate(sweep).metrics["accuracy"] == sweep.best.test_accuracy
    with pytest.raises(hpo.HpoError, match="would not compare"):
        run_here(sweep_of(patients, groups=[]), tmp_path)


def test_groups_that_cannot_be_kept_apart_are_a_doubt(patients, tmp_path):
    for first_view in patients.glob("*/*_0.png"):
        Image.new("RGB", (84, 84)).save(first_view)  # The same blank slice ties all the patients together.
    assert "the splits leak" in " ".join(run_here(sweep_of(patients), tmp_path).warnings)


def test_a_sweep_of_format_3_keeps_its_crop_and_its_split_and_is_told_of_the_doubts(patients, tmp_path):
    before = run_here(sweep_of(patients, groups=[], resize="crop"), tmp_path)
    fingerprint = before.snapshot.record.task.fingerprint
    as_format_3(before.folder)
    assert hpo.evaluate(before.folder).metrics["accuracy"] == before.best.test_accuracy
    after = run_here(sweep_of(patients, trials=2), tmp_path)
    assert (len(after.trials), after.snapshot.record.task.fingerprint) == (2, fingerprint)
    assert "the splits leak" in " ".join(after.warnings) and "began before hpo looked" in " ".join(after.warnings)


def test_ids_in_two_published_splits_are_a_doubt_wherever_the_score_is_and_are_not_quoted_there(tmp_path, capsys):
    views = {"train": range(2), "test": range(4, 6)}
    paths = [
        f"{s}/{kind}/77{kind}{n}_{view}.png" for s in views for kind in "12" for n in range(5) for view in views[s]
    ]
    sweep = run_here(sweep_of(save_collages(tmp_path / "photos", paths)), tmp_path, notes=(notes := Notes()))
    assert "7710" in notes and "--set 'data.groups=" in notes
    print_summary(sweep)
    card = (hpo.export(sweep, tmp_path / "model") / "README.md").read_text()
    texts = [
        "".join(capsys.readouterr()),
        json.dumps(sweep.to_json()),
        (sweep.folder / "report.html").read_text(),
        card,
    ]
    assert all("the splits leak" in " ".join(text.split()) for text in texts)
    assert "played no part" not in card and "7710" not in " ".join(sweep.warnings)
