"""Where the images were split without the search for other shots, the test score leaves those out."""

import pytest

import hpo
from hpo.datasets.decoded import ShotsUncheckedError
from hpo.models.backbones.catalogue import DINOV2_SMALL
from hpo.sweep.plan import make_plan, read_sweep
from hpo.vision.shots import before_split
from tests.support.backbones import backbone_sweep, download
from tests.support.pictures import save_shots
from tests.support.sweeps import Notes, run_here

PROBE = {"model": DINOV2_SMALL, "image_size": 56, "freeze": 1, "fit_head": True, "head": "ridge", "epochs": 1}


@pytest.fixture(autouse=True)
def _no_time_before_the_split(monkeypatch):
    def give_up(*arguments, **options):
        raise ShotsUncheckedError("there is no time")

    monkeypatch.setattr(before_split, "find_shots", give_up)
    download(DINOV2_SMALL)


@pytest.mark.parametrize("kind", [{}, {"fit_head": False, "head": None, "hflip": True}], ids=["probe", "trained"])
def test_the_score_is_that_of_the_images_without_a_seen_shot(kind, tmp_path):
    scene_of = save_shots(tmp_path / "photos", scenes=30, shots=2)
    data = {"path": str(tmp_path / "photos"), "test_fraction": 0.4}
    settings = backbone_sweep(PROBE | kind, data=data, budget={"trials": 1})
    task = make_plan(*read_sweep(settings, ()), Notes()).task
    rows = list(task.inventory.rows(task.images.label_of))
    seen = {scene_of[row["path"]] for row in rows if row["split"] != "test"}
    tested = [row["path"] for row in rows if row["split"] == "test"]
    unseen = [path for path in tested if scene_of[path] not in seen]

    sweep = run_here(settings, tmp_path)
    scores = hpo.evaluate(sweep)
    scored = set(scores.predictions["path"])
    # Collages look much alike, so the nearest neighbours of a few are not their other shots.
    assert set(unseen) <= scored and len(scored) - len(unseen) < 0.2 * (len(tested) - len(unseen))
    assert scores.metrics["accuracy"] == sweep.best.test_accuracy
    again = hpo.evaluate(hpo.export(sweep, tmp_path / "model"), tmp_path / "photos")
    assert set(again.predictions["path"]) & set(tested) == scored
    assert f"leaves out {len(tested) - len(scored)} of {len(tested)} images" in " ".join(sweep.warnings)


def test_a_score_on_nothing_but_seen_scenes_is_called_too_high(tmp_path):
    save_shots(tmp_path / "photos", scenes=4, shots=8)
    settings = backbone_sweep(PROBE, data={"path": str(tmp_path / "photos")}, budget={"trials": 1})
    assert "has seen another shot of each" in " ".join(run_here(settings, tmp_path).warnings)
