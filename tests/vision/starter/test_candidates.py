from dataclasses import replace

import pytest

from hpo.models.backbones.catalogue import DINOV2_BASE, DINOV2_LARGE, DINOV2_SMALL, RESNET18
from hpo.vision.starter.candidates import Workload, choose_candidates
from hpo.vision.starter.hardware import Hardware

LAPTOP, GPU = Hardware(1, 2, False, 1.2e11, 1.2e11), Hardware(1, 1, True, 1.2e13, 4e12)
PHOTOS = {"train": 3000, "val": 500, "test": 700}


def chosen(seconds, hardware=LAPTOP, counts=PHOTOS, size=400, missing=()):
    return choose_candidates(Workload(counts, 10, size, hardware, seconds), lambda model: model not in missing)


def test_more_time_never_makes_the_probe_smaller():
    sizes = [chosen(seconds)[0].probe_size for seconds in range(100, 2000, 50)]
    assert sizes == sorted(sizes) and sizes[0] < sizes[-1]


@pytest.mark.parametrize("seconds", [240, 600, 3600])
def test_the_probes_leave_time_for_an_epoch_of_fine_tuning(seconds):
    work, plan = Workload(PHOTOS, 10, 400, LAPTOP, seconds), chosen(seconds)
    probing = sum(work.probe_seconds(each.model, each.probe_size) for each in plan)
    assert probing + work.epoch_seconds(DINOV2_SMALL, plan[0].tuned_sizes[-1]) < work.usable_seconds


def test_a_gpu_gets_every_backbone_and_fine_tunes_those_whose_checkpoints_are_small_enough():
    is_tuned = {each.model: bool(each.tuned_sizes) for each in chosen(600, GPU) if each.probe_size}
    assert is_tuned == {DINOV2_SMALL: True, DINOV2_BASE: True, DINOV2_LARGE: False}


def test_a_larger_backbone_is_probed_only_once_the_small_one_can_be_fine_tuned_at_full_size():
    few = {"train": 560, "val": 100, "test": 120}
    plans = [chosen(seconds, counts=few) for seconds in range(60, 3600, 60)]
    assert {plan[0].tuned_sizes[-1] for plan in plans if len(plan) > 1} == {
        chosen(10**6, counts=few)[0].tuned_sizes[-1]
    }


def test_more_workers_buy_a_larger_plan():
    many = {"train": 10_000, "val": 2_000, "test": 500}
    one, four = (chosen(600, replace(GPU, workers=workers), many) for workers in (1, 4))
    assert {each.model for each in one} < {each.model for each in four}


def test_a_slow_test_in_fp32_is_counted():
    assert chosen(400, replace(LAPTOP, test_flops_per_second=2e10))[0].probe_size < chosen(400)[0].probe_size


def test_photos_always_get_a_backbone_and_many_thumbnails_get_one_that_can_be_trained():
    many = {"train": 40_000, "val": 7_000, "test": 10_000}
    assert [each.model for each in chosen(60, counts=many) if each.probe_size] == [DINOV2_SMALL]
    assert [each.model for each in chosen(600, counts=many, size=32) if each.tuned_sizes] == [RESNET18]


@pytest.mark.parametrize("missing", [[DINOV2_BASE], [DINOV2_SMALL, DINOV2_BASE, DINOV2_LARGE]])
def test_weights_that_cannot_be_had_are_done_without(missing):
    models = {each.model for each in chosen(3600, missing=missing)}
    assert (RESNET18 in models) == (DINOV2_SMALL in missing) and not models & set(missing)
