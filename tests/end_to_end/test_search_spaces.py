import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.servers import PATH
from tests.support.sweeps import run_here, small_folder, write_sweep

SPACES = Path(__file__).parents[2] / "search_spaces"
EXAMPLES = SPACES.with_name("examples")


@pytest.mark.parametrize("name", ["vit", "resnet", "vgg", "architectures", "vit_cifar10"])
def test_a_shipped_space_finds_a_winner_on_a_few_images(name, tmp_path):
    trials = 1 if name == "vit_cifar10" else 2  # Its networks are meant for a GPU.
    sweep = YAML(typ="safe").load(SPACES / f"{name}.yaml")
    sweep |= {"name": name, "data": {"path": str(small_folder()), "image_size": 28}, "budget": {"trials": trials}}
    sweep["parameters"]["epochs"] = 1
    done = run_here(sweep, tmp_path)
    assert [trial.state for trial in done.trials] == ["completed"] * trials
    assert done.best.test_accuracy is not None


@pytest.mark.usefixtures("trusted_import")
@pytest.mark.parametrize(("name", "good_enough"), [("pytorch_loop", 0.5), ("sklearn_regression", 70)])
def test_an_example_function_learns(name, good_enough, tmp_path):
    """Guessing gives a loss of 2.3 on the digits, and an RMSE of 77 on the diabetes data."""
    sweep = YAML(typ="safe").load(EXAMPLES / f"{name}.yaml")
    sweep |= {"name": name, "train": str(EXAMPLES / sweep["train"]), "budget": {"trials": 3}}
    assert run_here(sweep, tmp_path).best.value < good_enough


@pytest.mark.usefixtures("trusted_import")
def test_the_example_objective_learns(tmp_path):
    sweep = YAML(typ="safe").load(EXAMPLES / "optuna_objective.yaml")
    sweep |= {"train": str(EXAMPLES / sweep["train"]), "budget": {"trials": 3}}
    assert run_here(sweep, tmp_path).best.value > 0.8


def test_the_example_command_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", PATH)
    sweep = YAML(typ="safe").load(EXAMPLES / "command.yaml") | {"budget": {"trials": 2}}
    shutil.copy(EXAMPLES / "train_digits.py", tmp_path)
    done = run_here(write_sweep(tmp_path / "command.yaml", sweep), tmp_path / "runs")
    assert done.best.value > 0.8
    assert Path(done.best.files, "work/weights.npz").is_file()
