"""Other shots of one scene stay in one split. These tests run the real DINOv2-small."""

from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from hpo.models.backbones.catalogue import DINOV2_SMALL
from hpo.sweep.plan import make_plan, read_sweep
from hpo.vision.shots.features import EarlyFeatures
from hpo.vision.starter.images import settings_for_images, starter_for_images
from tests.support.backbones import download
from tests.support.pictures import collages, save_collages, save_shots, shots_of
from tests.support.sweeps import Notes, run_here, small_sweep

pytestmark = pytest.mark.usefixtures("shot_search")


@pytest.fixture(scope="module", autouse=True)
def _weights():
    download(DINOV2_SMALL)


def sweep_of(photos, **budget):
    return small_sweep({"epochs": 1}, data={"path": str(photos)}, budget={"trials": 1, **budget})


def checked(photos, **budget):
    """The rows of `check --csv` by path, and the warnings about the scores as one text."""
    task = make_plan(*read_sweep(sweep_of(photos, **budget), ()), Notes()).task
    return {row["path"]: row for row in task.inventory.rows(task.images.label_of)}, " ".join(task.record.warnings)


def test_turned_crops_stay_together_and_are_searched_for_once(tmp_path, monkeypatch):
    scene_of = save_shots(tmp_path, scenes=20, shots=4)
    rows, warnings = checked(tmp_path)
    places = defaultdict(set)
    for path, row in rows.items():
        places[scene_of[path]].add((row["split"], row["group"]))
    assert all(len(each) == 1 for each in places.values()) and len(set.union(*places.values())) == 20
    assert "80 images have copies or other shots" in warnings and "the search misses some" in warnings
    monkeypatch.delattr(EarlyFeatures, "__call__")
    assert checked(tmp_path)[0] == rows


def test_the_frames_of_a_pan_are_joined_although_its_ends_share_nothing(tmp_path):
    save_collages(tmp_path, [f"{kind}/{n}.png" for kind in "ab" for n in range(25)])
    scene = np.concatenate(collages(3, seed=1), axis=1)
    for number, left in enumerate(range(0, 168, 8)):
        Image.fromarray(scene[:, left : left + 84]).save(tmp_path / f"a/frame{number}.png")
    rows, _ = checked(tmp_path)
    assert len({row["group"] for path, row in rows.items() if "frame" in path} - {""}) == 1
    assert sum(bool(row["group"]) for row in rows.values()) == 21


def test_only_a_shot_with_the_same_label_leaves_published_training_images(tmp_path):
    save_collages(tmp_path, [f"{s}/{kind}/{n}.png" for s in ("test", "train") for kind in "ab" for n in range(6)])
    for number, kind in enumerate("ab"):
        (shot,) = shots_of(Image.open(tmp_path / f"test/a/{number}.png"), 1, np.random.default_rng(0))
        shot.save(tmp_path / f"train/{kind}/shot.png")
    rows, warnings = checked(tmp_path)
    assert rows[f"{tmp_path}/train/a/shot.png"]["split"] == "second shot of a test image"
    assert rows[f"{tmp_path}/train/b/shot.png"]["split"] in ("train", "val")
    assert rows[f"{tmp_path}/train/b/shot.png"]["group"] == f"{tmp_path}/test/a/1.png"
    assert "1 as a second shot of a test image" in warnings and "different labels" not in warnings


def test_exposures_that_pass_for_groups_give_way_to_the_scenes_unless_the_user_names_them(tmp_path):
    rng = np.random.default_rng(0)
    for scene, picture in enumerate(collages(16)):
        (folder := tmp_path / "photos" / "ab"[scene % 2]).mkdir(parents=True, exist_ok=True)
        for exposure, shot in enumerate(shots_of(picture, 4, rng)):
            shot.save(folder / f"exp{exposure}_{scene:02}.png")
    starter = starter_for_images(settings_for_images(folder.parent, ["budget.time=1"]), print, print)
    assert "groups" not in starter
    rows, _ = checked(folder.parent)
    assert len({(path[-6:], row["split"]) for path, row in rows.items()}) == 16
    run_here(sweep_of(folder.parent), tmp_path)
    assert "leak" not in " ".join(run_here(sweep_of(folder.parent, trials=2), tmp_path).warnings)

    named = sweep_of(folder.parent) | {"data": {"path": str(folder.parent), "groups": "**/<group>_*"}}
    (doubt,) = make_plan(*read_sweep(named, ()), Notes()).task.record.warnings
    assert "64 images look like shots of scenes that other groups show too" in doubt


def test_a_class_that_is_all_one_scene_is_split_with_a_doubt(tmp_path):
    for kind, picture in zip("ab", collages(2), strict=True):
        (tmp_path / kind).mkdir()
        for number, shot in enumerate(shots_of(picture, 12, np.random.default_rng(0))):
            shot.save(tmp_path / f"{kind}/{number}.png")
    rows, warnings = checked(tmp_path)
    assert {row["split"] for row in rows.values()} == {"train", "val", "test"}
    assert "24 images look like shots of one scene" in warnings


def test_a_search_that_would_take_too_much_of_the_time_is_given_up(tmp_path):
    save_collages(tmp_path, [f"{kind}/{n}.png" for kind in "ab" for n in range(130)])
    assert "needs a new sweep with a budget.time of over" in checked(tmp_path, time=0.01)[1]


def test_without_weights_the_score_says_so_and_the_split_stays_when_they_arrive(tmp_path, monkeypatch):
    save_shots(photos := tmp_path / "photos", scenes=10, shots=3)
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        offline.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no hub"))
        first = run_here(sweep_of(photos), tmp_path)
    assert "could not be checked for other shots" in " ".join(first.warnings)
    (first.folder / "split.safetensors").unlink()
    second = run_here(sweep_of(photos, trials=2), tmp_path)
    assert len(second.trials) == 2 and second.snapshot.record.task == first.snapshot.record.task
