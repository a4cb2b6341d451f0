import subprocess

import pytest

from hpo.vision.starter.hardware import detect_hardware
from tests.support.devices import without_a_gpu


@pytest.fixture(autouse=True)
def _one_gpu(monkeypatch):
    monkeypatch.setattr("hpo.engine.resources.this_machine", lambda: [{"CPU": 8, "GPU": 1}])
    monkeypatch.setattr("hpo.engine.resources.has_default_gpu", lambda nodes: True)


def test_a_gpus_speed_is_a_share_of_its_timed_peak(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 0, "7e14\n"))
    assert detect_hardware().flops_per_second == pytest.approx(1.4e14)


@without_a_gpu
def test_a_gpu_that_cannot_be_timed_counts_as_a_modest_one():
    assert detect_hardware().flops_per_second == pytest.approx(1e13)


@pytest.mark.gpu
def test_a_real_gpu_is_timed():
    speed = detect_hardware().flops_per_second
    assert 1e11 < speed < 1e16 and speed != pytest.approx(1e13)
