import re
import subprocess
import sys
from pathlib import Path

import pytest

from hpo.core.errors import InputError
from hpo.sweep.plan import make_plan, read_sweep
from hpo.vision.data.source import no_progress
from hpo.vision.starter import starter_file
from tests.support.pictures import class_folders
from tests.support.sweeps import Notes


def plan_of(text, folder):
    folder.mkdir(exist_ok=True)
    (folder / "sweep.yaml").write_text(text)
    return make_plan(*read_sweep(folder / "sweep.yaml", ()), Notes())


def start(path):
    return starter_file(path, no_progress, pytest.fail)


@pytest.mark.parametrize("name", ["photos", "my: photos #2", 'it\'s "é" [1]', "two\nlines", "old.yaml"])
def test_the_file_finds_its_images_wherever_it_is_saved(name, tmp_path, monkeypatch):
    class_folders(tmp_path / name, {"cat": 5, "dog": 6})
    monkeypatch.chdir(tmp_path)
    plan = plan_of(start(Path(name)), tmp_path / "configs")
    assert (plan.settings.name, plan.task.images.classes) == ("sweep", ["cat", "dog"])
    assert plan.settings.objectives[0].name == "val_accuracy"
    assert "class_weights" not in plan.settings.parameters


def test_a_table_is_a_start_too(tmp_path):
    class_folders(tmp_path, {"all": 8})
    (tmp_path / "a.csv").write_text("File;Class\n" + "".join(f"all\\{n}.png;00{n % 2}\n" for n in range(8)))
    assert plan_of(start(tmp_path / "a.csv"), tmp_path / "configs").task.images.classes == ["000", "001"]


def test_imbalanced_classes_get_a_balanced_metric_and_weights(tmp_path):
    text = start(class_folders(tmp_path / "photos", {"well": 20, "ill\nmetric: x": 4}))
    settings = plan_of(text, tmp_path).settings
    assert (settings.objectives[0].name, settings.parameters["class_weights"]) == ("val_balanced_accuracy", "balanced")


@pytest.mark.parametrize(("side", "size"), [(28, 28), (40, 40), (41, 41), (500, 96)])
def test_the_size_suits_the_images_and_the_networks_suit_a_cpu(side, size, tmp_path):
    plan = plan_of(start(class_folders(tmp_path / "photos", {"cat": 3, "dog": 3}, side)), tmp_path)
    assert (plan.task.images.image_size, plan.task.images.channels) == (size, 1)
    parameters = plan.settings.parameters
    widest = {**parameters, "width": max(parameters["width"]["values"])}
    assert plan.task.parameters.measures["flops"](plan.space.complete(widest)) < 120e6


def test_the_advice_on_fine_tuning_can_be_followed_to_the_letter(tmp_path):
    lines = start(class_folders(tmp_path / "photos", {"cat": 3, "dog": 3})).splitlines()
    advice = next(number for number, line in enumerate(lines) if "Photos usually" in line)
    changed = [*lines[: advice - 4], *(re.sub("# ", "", line) for line in lines[-4:])]
    assert list(plan_of("\n".join(changed), tmp_path).space.schema.conditional["model"]) == ["timm/resnet18.a1_in1k"]


def test_what_a_run_would_refuse_is_refused_now(tmp_path):
    with pytest.raises(InputError, match="Class 'dog' is too small to split"):
        start(class_folders(tmp_path, {"cat": 5, "dog": 1}))


def test_it_does_without_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, hpo.vision.starter; assert 'torch' not in sys.modules"], check=True
    )
