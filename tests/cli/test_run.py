import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.processes import hpo
from tests.support.sweeps import run_here, small_sweep

VIT = Path(__file__).parents[2] / "search_spaces" / "vit.yaml"
HEAD = "data: {dataset: fashion_mnist_sample}\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("parameters:\n  depht: [2, 3]\n", ["sweep.yaml:3", "depht", "'depth'"]),
        ("parameters:\n  dim: 50\n  heads: [3, 4]\n", ["sweep.yaml:", "heads", "dim"]),
        ("parameters: {depth: 2}\nresources: {gpus_per_trial: 1}\n", ["sweep.yaml:3", "gpus_per_trial", "auto"]),
        ("parameters: {depth: 2}\nresources: {cpus_per_trial: 9999}\n", ["sweep.yaml:3", "cpus_per_trial", "Lower"]),
    ],
)
def test_bad_input_stops_with_its_place_and_writes_nothing(text, said, tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(HEAD + text)
    done = hpo("run", file, "--output", tmp_path / "runs", code=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [words for words in said if words not in done.stderr] == [], done.stderr
    assert "Traceback" not in done.stderr and done.stdout == ""
    assert list(tmp_path.iterdir()) == [file]


def test_check_shows_the_data_sample_trials_and_the_plan():
    shown = hpo("check", VIT).stdout
    assert [words for words in ("1,500 test", "patch_size", "sandal", "epoch") if words not in shown.lower()] == []


def test_help_and_status_load_no_heavy_library(tmp_path):
    folder = run_here(small_sweep(budget={"trials": 1}), tmp_path).folder
    for arguments in (["--help"], ["status", folder], ["status", folder, "--json"]):
        command = [sys.executable, "-X", "importtime", "-m", "hpo", *arguments]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        loaded = {line.rpartition("|")[2].strip() for line in lines}
        assert "typer" in loaded and not loaded & {"torch", "ray", "mlflow", "optuna", "pandas"}


def test_help_is_in_the_order_of_use_with_an_example_and_the_version_is_the_packages():
    shown = hpo("-h").stdout
    assert re.findall(r"^  (\w+)  ", shown.partition("Commands:")[2], re.MULTILINE)[:5] == [
        "init",
        "audit",
        "check",
        "run",
        "status",
    ]
    assert "hpo run photos/ --time 10m" in shown
    assert "--set KEY=VALUE" in hpo("run", "-h").stdout
    assert hpo("--version").stdout == f"hpo {version('vision-hpo')}\n"
