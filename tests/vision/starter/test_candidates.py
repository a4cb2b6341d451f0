from dataclasses import replace

import pytest

from hpo.models.backbones.catalogue import CATALOGUE, DINOV2_BASE, DINOV2_LARGE, DINOV2_SMALL, RESNET18
from hpo.vision.starter.candidates import Workload, choose_candidates
from hpo.vision.starter.hardware import Hardware

LAPTOP, GPU = Hardware(1, 2, False, 1e11), Hardware(1, 1, True, 1e13)
PHOTOS = {"train": 3000, "val": 500, "test": 700}


def chosen(seconds, hardware=LAPTOP, counts=PHOTOS, size=400, missing=()):
    return choose_candidates(Workload(counts, 10, size, hardware, seconds), lambda model: model not in missing)


def test_more_time_or_a_gpu_buys_larger_backbones_and_deeper_fine_tuning():
    plans = [chosen(120), chosen(600), chosen(3600), chosen(600, GPU)]
    costs = [CATALOGUE[plan[-1].model].flops(plan[-1].image_size) for plan in plans]
    assert costs == sorted(set(costs))
    assert {each.model for each in plans[0]} == {DINOV2_SMALL}
    assert DINOV2_LARGE in {each.model for each in plans[-1]}
    assert [min(min(each.freeze) for each in plan) for plan in (plans[0], plans[-1])] == [1, 0]


@pytest.mark.parametrize(
    ("seconds", "hardware", "whole"),
    [
        (120, LAPTOP, []),
        (240, LAPTOP, [(DINOV2_SMALL, 84)]),
        (360, replace(LAPTOP, training_speed_up=3), [(DINOV2_SMALL, 112)]),
        (180, replace(LAPTOP, training_speed_up=3), [(DINOV2_SMALL, 84)]),
        (600, GPU, [(DINOV2_BASE, 224)]),
    ],
)
def test_one_dinov2_is_fine_tuned_whole_if_a_few_epochs_fit(seconds, hardware, whole):
    assert [(each.model, each.image_size) for each in chosen(seconds, hardware) if 0 in each.freeze] == whole


def test_photos_always_get_a_backbone_and_many_thumbnails_get_one_that_can_be_trained():
    many = {"train": 40_000, "val": 7_000, "test": 10_000}
    assert [(each.model, each.image_size) for each in chosen(60, counts=many)] == [(DINOV2_SMALL, 84)]
    assert [(each.model, each.freeze) for each in chosen(600, counts=many, size=32)] == [(RESNET18, (0.5,))]


@pytest.mark.parametrize("missing", [[DINOV2_BASE], [DINOV2_SMALL, DINOV2_BASE, DINOV2_LARGE]])
def test_weights_that_cannot_be_had_are_done_without(missing):
    models = {each.model for each in chosen(3600, missing=missing)}
    assert (RESNET18 in models) == (DINOV2_SMALL in missing) and not models & set(missing)
