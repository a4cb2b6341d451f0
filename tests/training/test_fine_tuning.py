import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

import hpo
from hpo.core.errors import InputError
from hpo.models.backbones.dinov2 import Embeddings
from hpo.models.weights import deserialise, serialise
from hpo.storage.folder import hold
from hpo.sweep.tasks import export
from hpo.training.batch_loader import BatchLoader
from hpo.training.compilation import Compiler
from hpo.training.fine_tuning import create_trainer
from tests.support.backbones import backbone_sweep, factory_and_config, hf_folder, hf_model
from tests.support.pictures import class_folders
from tests.support.sweeps import run_here

PROBE = {"fit_head": True, "freeze": 1}


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """Counts the images that go through DINOv2's first layer, by their size, starting from an empty feature cache."""
    counts, forward = Counter(), Embeddings.forward
    monkeypatch.setattr("hpo.datasets.feature_cache.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(Embeddings, "forward", lambda self, x: counts.update({x.shape[-1]: len(x)}) or forward(self, x))
    return counts


def trainer(kind="dinov2", device="cpu", **settings):
    factory, config = factory_and_config(hf_model(kind), **settings)
    return create_trainer(factory.card(config), factory.assets, BatchLoader(factory.images, torch.device(device)), 0)


def train(made, steps):
    list(made.set_up())
    for _ in range(steps):
        made.train_step()
    with made.validation() as validate:
        return validate(None, False).metrics


@pytest.mark.parametrize("settings", [PROBE, {"freeze": 1}, {"freeze": 0.5}])
def test_the_frozen_part_sees_each_image_once_in_all_epochs_and_trials(settings, embedded):
    first = train(trainer(**settings), 12)
    assert 292 <= embedded[28] <= 300, "192 training and 100 validation images, and the examples that try the split"
    embedded.clear()
    assert train(trainer(**settings), 12)["val_loss"] == first["val_loss"]
    assert embedded[28] <= 8


def test_training_on_cached_features_is_training_the_whole_network(monkeypatch):
    cached = train(trainer("resnet", freeze=0.6, precision="fp32"), 8)
    monkeypatch.setattr("hpo.training.fine_tuning.split_after_frozen", lambda *arguments: None)
    assert train(trainer("resnet", freeze=0.6, precision="fp32"), 8)["val_loss"] == pytest.approx(
        cached["val_loss"], 0.01
    )


def test_augmented_images_are_not_taken_from_the_cache(embedded):
    train(trainer(freeze=0.5, hflip=True), 12)
    assert embedded[28] >= 2 * 192 + 100


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["dinov2", "resnet"], ids=["LayerNorm", "BatchNorm"])
def test_fine_tuning_starts_from_the_fitted_head(kind, device):
    probed = train(trainer(kind, device, **PROBE), 12)
    assert probed["val_accuracy"] > 0.4
    tuned = train(trainer(kind, device, fit_head=True, freeze=0.5, lr=0), 1)
    assert tuned["val_loss"] == pytest.approx(probed["val_loss"], 0.05)


@pytest.mark.parametrize("settings", [PROBE, {"fit_head": True, "freeze": 0.5, "drop_path": 0.2, "crop_scale": 0.5}])
def test_a_resume_is_exact_even_when_the_cache_is_gone(settings, embedded, tmp_path):
    expected, paused = train(trainer(**settings), 9), trainer(**settings)
    train(paused, 4)
    shutil.rmtree(tmp_path / "features")
    state = serialise(paused.state())
    (resumed := trainer(**settings)).restore(deserialise(state))
    assert train(resumed, 5)["val_loss"] == pytest.approx(expected["val_loss"], 1e-3)


def test_the_first_images_of_a_probe_have_every_class():
    made = trainer(**PROBE)
    assert sorted(made.loader.images.labels[made.train_order[:10]]) == list(range(10))


def test_heads_are_ordinary_trials_that_survive_a_kill_and_export_as_one_model(tmp_path, monkeypatch):
    photos = class_folders(tmp_path / "photos", {"train/a": 300, "train/b": 100, "test/a": 10, "test/b": 10}, size=40)
    backbone = shutil.copytree(hf_folder("dinov2"), tmp_path / "backbone")
    parameters = {**PROBE, "model": f"hf/{backbone}", "epochs": "auto", "image_size": [14, 28]}
    written = backbone_sweep(parameters, data={"path": str(photos), "resize": "pad"}, budget={"time": "1h"})
    assert len(run_here(written, tmp_path, jobs=1).trials) == 1
    sweep = run_here(written, tmp_path)
    assert [trial.state for trial in sweep.trials] == ["completed"] * 2
    history = sweep.best.history
    assert [round(22 * result["epoch"]) for result in history] == [4, 8, 16, 22], "as the images double"
    assert sweep.best.value == history[-1]["val_accuracy"]
    assert Path(sweep.best.checkpoint).stat().st_size < 5000, "the backbone is stored once"
    with hold(sweep.folder):  # A running sweep's checkpoint is loaded from a copy.
        assert hpo.load_model(sweep.folder).classes == sweep.classes

    shutil.copy(hf_folder("dinov2", seed=1) / "model.safetensors", backbone)
    with pytest.raises(InputError, match=r"The pretrained weights of hf/.* have changed"):
        run_here(written, tmp_path)
    shutil.rmtree(backbone)
    files = sorted(photos.glob("test/*/*"))
    from_sweep = hpo.load_model(sweep.folder).probabilities(files)
    assert export(str(sweep.folder), tmp_path / "model", trial=None, onnx=True)[1][1:] == [
        "model.onnx",
        "model.safetensors",
    ]
    shutil.rmtree(sweep.folder / "backbones")
    with pytest.raises(InputError, match="holds only the trained layers"):
        hpo.load_model(sweep.folder)
    exported = hpo.load_model(tmp_path / "model")
    assert torch.equal(exported.probabilities(files), from_sweep)
    right = [each.label == file.parent.name for each, file in zip(exported.predict(files), files, strict=True)]
    assert sum(right) / 20 == sweep.best.test_accuracy


def test_a_backbone_too_slow_to_validate_in_the_time_left_gives_way_to_the_winners_test(tmp_path, monkeypatch, clock):
    forward = Embeddings.forward

    def slow_at_56_px(self, images):
        clock.seconds += len(images) * (1.2 if images.shape[-1] == 56 else 0.01)
        return forward(self, images)

    monkeypatch.setattr(Embeddings, "forward", slow_at_56_px)
    monkeypatch.setattr("hpo.datasets.feature_cache.cache_folder", lambda: tmp_path)
    points = {"points_to_evaluate": [{"image_size": 28}, {"image_size": 56}]}
    parameters = {**PROBE, "epochs": "auto", "image_size": [28, 56]}
    sweep = run_here(backbone_sweep(parameters, budget={"time": 40}, search=points), tmp_path)
    assert [bool(trial.history) for trial in sweep.trials] == [True, False]
    assert sweep.best.test_accuracy is not None and clock.seconds < 40


@pytest.mark.parametrize(
    ("settings", "compiled_steps"), [({"freeze": 0.5, "hflip": True}, 2), ({"freeze": 0.5}, 0), (PROBE, 0)]
)
def test_only_a_trial_whose_steps_run_the_whole_network_is_compiled(settings, compiled_steps):
    runs, made = [], trainer(**settings)
    compiler = Compiler(lambda graph, _: lambda *inputs: runs.append(1) or graph(*inputs))
    made.compile(partial(compiler.compile, "backbone"))
    runs.clear()
    train(made, 1)
    train(made, 1)
    assert len(runs) == compiled_steps


def test_a_state_holds_the_trained_weights_and_the_changed_statistics_alone():
    made = trainer("resnet", freeze=0.6)
    before, held_at_first = (
        {name: tensor.clone() for name, tensor in made.network.state_dict().items()},
        set(made.weights()),
    )
    train(made, 3)
    changed = {name for name, tensor in made.network.state_dict().items() if not tensor.equal(before[name])}
    assert set(made.weights()) == changed < set(before)
    assert {name.rpartition(".")[2] for name in changed - held_at_first} == {
        "running_mean",
        "running_var",
        "num_batches_tracked",
    }
