import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import hpo
from hpo import export
from hpo.cli.commands import evaluate
from hpo.core.errors import InputError
from hpo.models.backbones.dinov2 import Embeddings
from hpo.storage.folder import hold
from hpo.training.batch_loader import BatchLoader
from hpo.training.fitted_head import stratified_order
from hpo.training.learner import create_learner
from tests.support.backbones import backbone_sweep, built_backbone, hf_folder
from tests.support.pictures import class_folders
from tests.support.sweeps import run_here
from tests.support.training import DEVICES, after_epoch, after_steps, sample

PROBE = {"fit_head": True, "freeze": 1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["dinov2", "resnet"], ids=["LayerNorm", "BatchNorm"])
def test_fine_tuning_starts_from_the_fitted_head(kind, device):
    loader = BatchLoader(sample(), torch.device(device))
    probed = after_epoch(create_learner(built_backbone(kind, loader, **PROBE)))
    assert probed["val_accuracy"] > 0.4
    tuned = after_steps(create_learner(built_backbone(kind, loader, fit_head=True, freeze=0.5, lr=0)), 1)
    assert tuned["val_loss"] == pytest.approx(probed["val_loss"], 0.05)


def test_the_first_images_of_a_probe_have_every_class():
    assert sorted(sample().labels[stratified_order(sample())[:10]]) == list(range(10))


def test_a_probe_on_a_gpu_takes_many_steps_at_once_and_skips_no_milestone(monkeypatch):
    monkeypatch.setattr("hpo.training.frozen_features.FrozenFeatures.batch_size", 80)
    monkeypatch.setattr("hpo.training.fitted_head._FIRST_RESULT_IMAGES", 32)
    probe = create_learner(built_backbone(**PROBE))
    assert [probe.advance() or probe.step for _ in range(3)] == [3, 8, 12]
    assert (probe.milestones, probe.images) == ([3, 12], 192)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["dinov2", "test_resnet"])
def test_a_kernel_head_takes_the_place_of_any_backbones_linear_one(kind, device):
    loader = BatchLoader(sample(), torch.device(device))
    model = built_backbone(kind, loader, head="kernel", **PROBE)
    assert after_epoch(create_learner(model))["val_accuracy"] > 0.4
    assert [len(tensor) for name, tensor in model.weights().items() if name.endswith(".centres")] == [192]


def test_a_kernel_head_is_refused_for_a_trial_that_would_train_it(tmp_path):
    with pytest.raises(InputError, match="`head: kernel` is not trained, so it needs"):
        run_here(backbone_sweep({**PROBE, "head": "kernel", "freeze": 0.5}), tmp_path)


def test_heads_are_ordinary_trials_that_survive_a_kill_and_export_as_one_model(tmp_path, monkeypatch):
    photos = class_folders(tmp_path / "photos", {"train/a": 300, "train/b": 100, "test/a": 10, "test/b": 10}, size=40)
    backbone = shutil.copytree(hf_folder("dinov2"), tmp_path / "backbone")
    parameters = {**PROBE, "model": f"hf/{backbone}", "epochs": "auto", "image_size": [14, 28]}
    parameters |= {"head": "kernel", "features": "pooled"}
    written = backbone_sweep(parameters, data={"path": str(photos), "resize": "pad"}, budget={"time": "1h"})
    assert len(run_here(written, tmp_path, jobs=1).trials) == 1
    sweep = run_here(written, tmp_path)
    assert [trial.state for trial in sweep.trials] == ["completed"] * 2
    history = sweep.best.history
    assert [round(22 * result["epoch"]) for result in history] == [5, 22], "as the images grow fourfold"
    assert sweep.best.value == history[-1]["val_accuracy"]
    assert all(name.startswith("hpo") for name in load_file(sweep.best.checkpoint)), "the backbone is stored once"
    with hold(sweep.folder):  # A running sweep's checkpoint is loaded from a copy.
        assert hpo.load_model(sweep.folder).classes == sweep.classes

    shutil.copy(hf_folder("dinov2", seed=1) / "model.safetensors", backbone)
    with pytest.raises(InputError, match=r"The pretrained weights of hf/.* have changed"):
        run_here(written, tmp_path)
    shutil.rmtree(backbone)
    files = sorted(photos.glob("test/*/*"))
    from_sweep = hpo.load_model(sweep.folder).probabilities(files)
    assert (export(sweep, tmp_path / "model", format="onnx") / "model.onnx").is_file()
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


@pytest.mark.parametrize("head", ["ridge", "kernel"])
def test_a_refitted_head_has_learnt_the_validation_images_and_no_score_is_measured_on_them(head, tmp_path, capsys):
    counts = {"train/a": 300, "train/b": 100, "test/a": 10, "test/b": 10}
    data = {"path": str(class_folders(tmp_path / "photos", counts)), "val_fraction": 0.4}
    parameters = {**PROBE, "head": head, "epochs": 1}
    plain, refitted = (
        run_here(backbone_sweep(parameters | {"refit_head": refits}, data=data), tmp_path / str(refits))
        for refits in (False, True)
    )
    last = refitted.best.history[-1]
    assert last["val_loss"] == plain.best.history[-1]["val_loss"] and 0.5 < last["cv_accuracy"] <= 1

    def rows(sweep, split):
        capsys.readouterr()
        evaluate(str(sweep.folder), as_csv=True, split=split)
        return capsys.readouterr().out

    assert rows(plain, "val") == rows(refitted, "val") and rows(plain, "test") != rows(refitted, "test")
    export(str(refitted.folder), tmp_path / "model")
    evaluate(str(tmp_path / "model"), tmp_path / "photos", as_json=True, split="all")
    found = json.loads(capsys.readouterr().out)
    assert (found["images"], found["accuracy"]) == (20, refitted.best.test_accuracy)
