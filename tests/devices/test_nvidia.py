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
