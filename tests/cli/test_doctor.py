import re

import pytest
import torch

from hpo.cli.commands import doctor
from hpo.core.errors import DeviceError
from hpo.vision import doctor as measuring
from tests.support.devices import nvidia_smi, without_a_gpu
from tests.support.graphs import simulate_cuda_graphs
from tests.support.training import SMALLEST, sample


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(measuring, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(measuring, "_TRAINING_IMAGES", 512)
    monkeypatch.setattr(measuring, "usable_cores", lambda: 1)


@without_a_gpu
def test_it_shows_the_machine_measures_the_cpu_and_says_how_to_mend_the_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "Tesla V100, 7.0, 535.104.05, 16384 MiB"))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    with pytest.raises(DeviceError, match=r"(?s)cannot train on cuda:0: .*--torch-backend cu126"):
        doctor()
    said = capsys.readouterr().out
    assert all(fact in said for fact in (torch.__version__, "NVIDIA 535.104.05", "Tesla V100, 16384 MiB"))
    assert re.findall(r"(?m)^cpu +(\w+) +\w+ +eager +[12]\.\d+ +0\.\d+% +[1-9][\d,]*$", said) == ["vit", "resnet"]


def test_a_device_whose_weights_do_not_learn_disagrees_with_the_cpu(monkeypatch):
    def break_the_device(device):
        monkeypatch.setattr("hpo.training.optimizer.Optimizer.step", lambda *_: None)

    monkeypatch.setattr(measuring, "find_fault", break_the_device)  # It is called after the reference has trained.
    (found,) = measuring.diagnose([torch.device("cpu")])
    assert "does not agree with the CPU" in found.fault
    assert all(each.difference > measuring.TOLERANCE for each in found.measurements)


@pytest.mark.parametrize("fault", [None, "Captured steps do not agree", "The capture failed"])
def test_captured_steps_are_compared_with_eager_ones(fault, monkeypatch):
    simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(measuring, "_MODELS", {"resnet": SMALLEST["resnet"]})
    images, cpu = sample(512), torch.device("cpu")
    eager = [measuring._measure("resnet", images, cpu, 1)]
    if fault:
        broken = "replay" if "agree" in fault else "capture_begin"
        monkeypatch.setattr(torch.cuda.CUDAGraph, broken, lambda self: None)
    captured, found = measuring.check_cuda_graphs(images, cpu, eager)
    if fault:
        assert fault in found and found.endswith("Leave `cuda_graphs` off on cpu.")
    else:
        assert ([each.difference for each in captured], found) == ([0], None)


@pytest.mark.gpu
def test_every_real_gpu_agrees_with_the_cpu(capsys):
    doctor()
    assert re.search(r"(?m)^cuda:0 .* captured ", capsys.readouterr().out)
