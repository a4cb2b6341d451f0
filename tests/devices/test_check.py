import platform

import pytest
import torch

from hpo.core.errors import DeviceError
from hpo.devices.check import find_fault, trial_device
from hpo.devices.setup import best_device
from tests.support.devices import without_a_gpu

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_working_device_always_passes_and_no_random_state_changes(device):
    for seed in range(100):
        state = torch.manual_seed(seed).get_state()
        with torch.no_grad():
            assert find_fault(torch.device(device)) is None
        assert torch.equal(torch.get_rng_state(), state)


def test_a_device_that_computes_wrongly_fails(monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", lambda loss, weights: [torch.zeros_like(each) for each in weights])
    assert "A step that must lower the loss" in find_fault(CPU)


@without_a_gpu
def test_a_card_that_torch_sees_but_cannot_use_is_not_the_best_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert best_device() == CPU


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine on which MPS fails")
def test_a_mac_trains_on_mps_only_when_it_is_given_the_gpu(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert trial_device(0) == CPU
    with pytest.raises(DeviceError, match=r"cannot train on mps: .*\nMPS needs Apple Silicon"):
        trial_device(1)
