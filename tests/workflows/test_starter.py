import pytest

from hpo.core.errors import InputError
from hpo.models.backbones.catalogue import DINOV2_SMALL, RESNET18
from hpo.sweep.plan import read_sweep
from hpo.workflows.starter import sweep_file_for
from tests.support.backbones import download
from tests.support.pictures import class_folders
from tests.support.sweeps import Notes, run_here, small_sweep


@pytest.fixture
def photos(tmp_path, no_hub):
    return class_folders(tmp_path / "my: photos", {"cat": 5, "dog": 6})


def test_the_file_is_written_once_into_the_sweeps_folder_and_keeps_its_edits(photos, tmp_path):
    file, _ = sweep_file_for(photos / "cat" / "..", tmp_path / "runs", ["budget.time=90"], notes := Notes())
    settings = read_sweep(file, ())[1]
    assert (file, settings.name, settings.budget.time) == (tmp_path / "runs/my: photos/sweep.yaml", "my: photos", 90)
    assert "So this sweep trains from scratch" in notes
    file.write_text(edited := file.read_text() + "keep_checkpoints: 1\n")
    assert sweep_file_for(photos, tmp_path / "runs", ["budget.time=1h"], Notes())[0].read_text() == edited


def test_a_file_that_had_to_do_without_weights_gives_way_once_they_can_be_had(photos, tmp_path, monkeypatch):
    file, _ = sweep_file_for(photos, tmp_path / "runs", ["data.seed=7"], Notes())
    offline = file.read_text()
    monkeypatch.undo()
    download(RESNET18), download(DINOV2_SMALL)
    assert sweep_file_for(photos, tmp_path / "runs", ["budget.time=60"], notes := Notes())[0] == file
    settings = read_sweep(file, ())[1]
    assert (settings.parameters["pretrained"], settings.data.seed) == (True, 7)
    assert (tmp_path / "runs/my: photos-offline/sweep.yaml").read_text() == offline and "photos-offline" in notes
    sweep_file_for(photos, tmp_path / "runs", [], Notes())
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_other_images_of_the_same_name_need_a_name_of_their_own(photos, tmp_path):
    sweep_file_for(photos, tmp_path / "runs", [], Notes())
    other = class_folders(tmp_path / "other" / photos.name, {"cat": 5, "dog": 6})
    with pytest.raises(InputError, match="--set name=NEW_NAME"):
        sweep_file_for(other, tmp_path / "runs", [], Notes())
    assert sweep_file_for(other, tmp_path / "runs", ["name=second"], Notes())[0].parent.name == "second"


def test_a_sweep_from_a_file_of_that_name_is_left_alone(photos, tmp_path):
    run_here(small_sweep(name=photos.name), tmp_path / "runs", jobs=0)
    with pytest.raises(InputError, match="was started from a sweep file"):
        sweep_file_for(photos, tmp_path / "runs", [], Notes())
