"""The measurements here are those of real files on one machine. tests/vision/test_limits.py takes its own."""

import random

import pytest

from hpo.config.building import listed_points
from hpo.core.errors import InputError
from hpo.inference.footprint import Footprint
from hpo.models.backbones.catalogue import DINOV2_SMALL, MOBILENET_LARGE, MOBILENET_SMALL, VIT_TINY
from hpo.sweep.plan import make_plan, read_sweep
from hpo.vision import limits
from hpo.workflows.starter import sweep_file_for
from tests.support.backbones import download
from tests.support.pictures import class_folders
from tests.support.sweeps import Notes

AT_224_PX = {
    DINOV2_SMALL: (23, 38),
    VIT_TINY: (6, 16),
    MOBILENET_LARGE: (4.4, 4.4),
    MOBILENET_SMALL: (1.7, 1.5),
    "resnet": (0.1, 12),
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Writes or finds the starter file. Returns its plan, and the networks that were measured."""
    download(DINOV2_SMALL)
    photos, measured = class_folders(tmp_path / "photos", {"cat": 5, "dog": 5}, 224), []

    def measure(self, card):
        measured.append((card.config["model"], card.image_size))
        size, latency = AT_224_PX[card.config["model"]]
        return Footprint(size, latency * (card.image_size / 224) ** 2, True)

    monkeypatch.setattr(limits.Footprints, "_measure", measure)
    monkeypatch.setattr(limits, "_measured", {})
    monkeypatch.setattr("hpo.vision.starter.images.fetch_catalogued", lambda model, note: None)
    monkeypatch.setattr("hpo.vision.starter.candidates._DINOV2_SIZES", {DINOV2_SMALL: range(84, 225, 14)})

    def run(*overrides):
        file, _ = sweep_file_for(photos, tmp_path / "runs", overrides, Notes())
        return make_plan(*read_sweep(file, overrides), Notes()), measured

    return run


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["limits.size=30MB"], {DINOV2_SMALL: 224}),
        (["limits.size=15MB", "limits.latency=20ms"], {VIT_TINY: 224, MOBILENET_LARGE: 224}),
        (["limits.latency=10ms"], {DINOV2_SMALL: 112, VIT_TINY: 160, MOBILENET_LARGE: 224}),
        (["limits.size=2MB"], {MOBILENET_SMALL: 224}),
    ],
)
def test_each_backbone_gets_the_largest_size_that_fits_and_the_run_measures_nothing_more(overrides, expected, start):
    plan, measured = start(*overrides)
    points = [point.config for point in listed_points(plan.space, plan.settings)]
    assert {each["model"]: each["image_size"] for each in points if each.get("freeze") == 1} == expected
    assert all(plan.space.contains(plan.space.sample(random.Random(seed)).config) for seed in range(50))
    assert len(measured) <= len(set(measured)) + (DINOV2_SMALL in expected), "its probe reads more than the class token"


def test_a_limit_that_nothing_meets_is_refused_before_any_backbone_is_measured(start):
    with pytest.raises(InputError, match=r"No model can meet the limits.* 0\.1 MB and 0\.188 ms"):
        start("limits.latency=0.1ms")


def test_other_limits_get_a_sweep_of_their_own_and_the_same_command_finds_it_again(start):
    names = [start(*each)[0].settings.name for each in ([], ["limits.size=2MB"], ["limits.size=2000kB"], [])]
    assert names == ["photos", "photos-2MB", "photos-2MB", "photos"]
