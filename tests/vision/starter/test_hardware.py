from pathlib import Path

import pytest
import torch

from hpo.core.errors import DeviceError
from hpo.vision.starter.hardware import measure_hardware
from hpo.vision.starter.images import settings_for_images
from tests.support.devices import without_a_gpu

pytestmark = pytest.mark.usefixtures("real_timing")


def measured(*overrides):
    return measure_hardware(settings_for_images(Path("photos"), overrides), None, pytest.fail)


@pytest.fixture(autouse=True)
def _two_gpus(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 2}')


def test_a_user_who_turns_the_gpus_off_gets_a_plan_for_the_cpus():
    before = torch.get_num_threads(), torch.get_rng_state().tolist()
    hardware = measured("resources.gpus_per_trial=0")
    assert (hardware.describe(), hardware.workers, hardware.has_gpu) == ("2 CPU cores", 1, False)
    assert 1e8 < hardware.test_flops_per_second < 1e13
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == before


@without_a_gpu
def test_a_broken_gpu_is_reported_before_anything_is_planned_for_it(monkeypatch):
    monkeypatch.delenv("HPO_LOGICAL_GPUS", raising=False)
    with pytest.raises(DeviceError, match=r"(?s)^On .*cannot train on cuda:0.*gpus_per_trial to 0"):
        measured()


@pytest.mark.gpu
def test_a_real_gpu_is_timed():
    hardware = measured()
    assert hardware.describe() == "2 GPUs" and 5e11 < hardware.test_flops_per_second < 1e16
