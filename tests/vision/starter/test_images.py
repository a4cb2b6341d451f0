import json
import random
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import pytest
from PIL import Image

from hpo.cli.commands import check
from hpo.config.building import listed_points
from hpo.core.errors import InputError
from hpo.models.backbones.catalogue import DINOV2_SMALL
from hpo.search.schedulers.scheduler import create_scheduler
from hpo.sweep.plan import make_plan, read_sweep
from hpo.training.hyperparameters import is_linear_probe
from hpo.vision.starter.hardware import Hardware
from hpo.workflows.init import starter_file
from tests.support.backbones import download
from tests.support.layouts import lines, write
from tests.support.pictures import class_folders
from tests.support.searching import simulate
from tests.support.sweeps import Notes

pytestmark = pytest.mark.usefixtures("no_hub")


def plan_of(text, folder):
    folder.mkdir(exist_ok=True)
    (folder / "sweep.yaml").write_text(text)
    return make_plan(*read_sweep(folder / "sweep.yaml", ()), Notes())


def start(path):
    return starter_file(path, print, print)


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


@pytest.mark.parametrize(("side", "sizes"), [(28, [28]), (40, [40]), (41, [28, 41]), (500, [28, 96])])
def test_without_weights_it_says_so_and_its_networks_suit_a_cpu(side, sizes, tmp_path):
    warnings = []
    plan = plan_of(
        starter_file(class_folders(tmp_path / "a", {"cat": 3, "dog": 3}, side), warnings.append, print), tmp_path
    )
    assert len(warnings) == 1 and "So this sweep trains from scratch" in warnings[0]
    first = [point.config for point in listed_points(plan.space, plan.settings)]
    assert [(each["model"], each["image_size"], each["epochs"]) for each in first] == [
        ("resnet", size, "auto") for size in sizes
    ]
    draws = (plan.space.sample(random.Random(seed)).config for seed in range(20))
    assert max(map(plan.task.parameters.measures["flops"], draws)) < 120e6 and plan.task.images.channels == 1


@pytest.mark.parametrize("shapes", [[(60, 40), (40, 53)], [(60, 30), (30, 200)]])
def test_images_of_any_shape_are_kept_whole(shapes, tmp_path):
    for file, shape in zip(class_folders(tmp_path / "a", {"cat": 4, "dog": 4}).glob("*/*"), cycle(shapes)):
        Image.open(file).resize(shape).save(file)
    assert plan_of(start(tmp_path / "a"), tmp_path).task.images.resize == "squash"


@pytest.fixture
def photo_starter(tmp_path, monkeypatch):
    """That of a machine which can afford DINOv2-small, and fine-tune it."""
    monkeypatch.undo()
    download(DINOV2_SMALL)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("hpo.vision.starter.images.measure_hardware", lambda *_: Hardware(1, 1, False, 1e10, 1e10))
    monkeypatch.setattr("hpo.vision.starter.candidates._DINOV2_SIZES", {DINOV2_SMALL: range(84, 225, 14)})
    return starter_file(class_folders(tmp_path / "photos", {"cat": 5, "dog": 5}, 200), pytest.fail, print, 1800)


def test_photos_get_probes_first_and_a_space_in_which_every_draw_is_valid(photo_starter, tmp_path):
    assert f"# {DINOV2_SMALL}: 88 MB from huggingface.co, under apache-2.0" in photo_starter
    plan = plan_of(photo_starter, tmp_path)
    probe, tuned, scratch = (point.config for point in listed_points(plan.space, plan.settings))
    assert is_linear_probe(probe) and (probe["head"], probe["features"]) == ("kernel", "pooled")
    assert 0 < tuned["freeze"] < 1 and tuned["backbone_lr"] < tuned["lr"]
    assert scratch["model"] == "resnet" and scratch["image_size"] < probe["image_size"]
    assert {"model", "image_size", "freeze", "lr", "backbone_lr", "hflip"} <= set(plan.space.varied)
    assert "crop_scale" not in plan.settings.parameters
    draws = [plan.space.sample(random.Random(seed)).config for seed in range(100)]
    assert all(map(plan.space.contains, draws))
    probes = (each for each in draws if each.get("freeze") == 1)
    assert all(each == probe for each in probes), "no two probes differ only in vain"


@pytest.mark.parametrize("model", ["resnet", DINOV2_SMALL, "vit"])
def test_the_starter_can_be_narrowed_to_one_model_from_the_command_line(model, photo_starter, tmp_path):
    (tmp_path / "sweep.yaml").write_text(photo_starter)
    plan = make_plan(*read_sweep(tmp_path / "sweep.yaml", [f"parameters.model={model}"]), notes := Notes())
    config = plan.space.sample(random.Random(0)).config
    assert (config["model"], "freeze" in config, "width" in config) == (model, model == DINOV2_SMALL, model == "resnet")
    assert "is not a valid point" in notes and "so no trial has" in notes


def test_what_a_run_would_refuse_is_refused_now(tmp_path):
    with pytest.raises(InputError, match="Class 'dog' is too small to split"):
        start(class_folders(tmp_path, {"cat": 5, "dog": 1}))


def test_it_does_without_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, hpo.vision.starter; assert 'torch' not in sys.modules"], check=True
    )


def test_the_answers_of_set_are_written_down_and_check_gives_the_counts_as_json(tmp_path, capsys):
    table = lines("id,kind,site", lambda n, kind: f"{n},{kind},{n // 4}")
    root = write(tmp_path / "set", "train/{n}.png", "extra/b{n}.png", **{"meta.csv": table})
    overrides = ["data.columns.label=kind", "data.test_fraction=0", "name=mine", "budget.trials=3"]
    text = starter_file(root, (notes := Notes()).warn, notes.note, 90, overrides)
    assert notes.lines[0].splitlines()[1].split() == ["fox", "3", "1", "0"] and "extra have no labels" in notes
    assert "# decoded once" in text
    (tmp_path / "sweep.yaml").write_text(text)
    assert read_sweep(tmp_path / "sweep.yaml", ())[1].budget.model_dump(exclude_none=True) == {"time": 90, "trials": 3}
    check(tmp_path / "sweep.yaml", as_json=True)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["name"], shown["classes"], shown["warnings"][0]) == ("mine", ["fox", "owl"], notes.warnings[0])
    assert shown["counts"] == {
        name: dict.fromkeys(["fox", "owl"], n) for name, n in (("train", 3), ("val", 1), ("test", 0))
    }


@pytest.mark.parametrize("workers", [1, 4, 16])
def test_on_gpus_optuna_searches_sizes_and_recipes_with_every_worker_busy(
    workers, photo_starter, tmp_path, monkeypatch
):
    gpus = Hardware(workers, 1, True, 1.2e13, 4e12)
    monkeypatch.setattr("hpo.vision.starter.images.measure_hardware", lambda *_: gpus)
    plan = plan_of(starter_file(tmp_path / "photos", pytest.fail, print, 60), tmp_path)

    def accuracy(config, epoch):
        return (0.9 if "freeze" in config else 0.6) * (1 - config["weight_decay"] / 10) * epoch / (epoch + 1)

    run = simulate(create_scheduler(plan.settings, plan.space), accuracy, lambda config: 2, workers=workers)
    tuned = [trial.config for trial in run.trials if trial.config.get("freeze", 1) < 1]
    assert run.busy > 0.95 and len(run.trials) >= 6 * workers
    assert all(len({config[name] for config in tuned}) > 1 for name in ("image_size", "batch_size", "backbone_lr"))


def test_a_probe_that_needs_most_of_the_time_leaves_none_for_sampled_trials(photo_starter, tmp_path, monkeypatch):
    monkeypatch.setattr("hpo.vision.starter.images.measure_hardware", lambda *_: Hardware(1, 1, False, 1e8, 1e8))
    settings = plan_of(starter_file(tmp_path / "photos", pytest.fail, print, 240), tmp_path).settings
    assert [point.get("freeze") for point in settings.search.points_to_evaluate] == [1, None]
    assert settings.budget.trials == 2
