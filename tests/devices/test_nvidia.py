import pytest

from hpo.devices.nvidia import remedy
from tests.support.devices import nvidia_smi


@pytest.mark.parametrize(
    ("cards", "built_for", "advice"),
    [
        (["NVIDIA A100, 8.0, 535.104.05"], "13.0", "--torch-backend cu126 torch=="),
        (["Tesla V100, 7.0, 580.65.06"], "13.0", "--torch-backend cu126 torch=="),
        (["NVIDIA A100, 8.0, 580.65.06", "Tesla P100, 6.0, 580.65.06"], "13.0", "--torch-backend cu126 torch=="),
        (["NVIDIA RTX 5090, 12.0, 580.65.06"], "12.6", "--torch-backend cu130 torch=="),
        (["NVIDIA H100, 9.0, 580.65.06"], None, "--torch-backend cu130 torch=="),
        (["NVIDIA RTX 5090, 12.0, 570.86"], "13.0", "needs 580 or later"),
        (["Tesla T4, 7.5, 510.47.03"], "13.0", "needs 525 or later"),
        (["Tesla K80, 3.7, 470.57"], "13.0", "No build of torch"),
        (["NVIDIA H100, 9.0, 580.65.06"], "13.0", "This build of torch suits"),
    ],
)
def test_the_remedy_suits_the_driver_and_every_card(cards, built_for, advice, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, *(f"{card}, 16384 MiB" for card in cards)))
    assert advice in remedy(built_for)


def test_a_driver_that_is_missing_or_broken_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "nvidia-smi is missing" in remedy("13.0")
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "Failed to initialize NVML: Driver/library version mismatch"))
    assert "version mismatch" in remedy("13.0")


@pytest.mark.parametrize(("installed", "advised"), [("2.14.1", "torch==2.14.1+cu126"), ("2.16.0", "'torch==2.14.*'")])
def test_an_old_driver_gets_a_release_that_was_still_built_for_it(installed, advised, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "NVIDIA A100, 8.0, 535.104.05, 16384 MiB"))
    monkeypatch.setattr("hpo.devices.nvidia.version", lambda name: installed)
    assert f"--torch-backend cu126 {advised} " in remedy("13.0")
