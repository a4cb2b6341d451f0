import shutil

import pytest

import hpo
from hpo.core.errors import InputError
from hpo.storage.ledger import Ledger
from hpo.training.gradient_descent import GradientDescent
from hpo.workflows.refit import refit
from tests.support.backbones import backbone_sweep
from tests.support.builders import builder_sweep
from tests.support.sweeps import (
    InProcessEngine,
    Killed,
    Notes,
    find_model,
    run_here,
    small_folder,
    small_sweep,
    write_sweep,
)


def refitted(sweep, destination, **options):
    """The summary as one text, and the ledger of the refit that was run last."""
    summary = refit(
        str(sweep.folder), destination, engine=InProcessEngine(), reporter=Notes(), mirrored=False, **options
    )
    ledgers = map(Ledger, sweep.folder.parent.glob("*-refit-*"))
    return "\n".join(summary), max(ledgers, key=lambda ledger: ledger.sweep.created_at)


@pytest.fixture
def sweep(tmp_path):
    shutil.copytree(small_folder(), tmp_path / "photos")
    return run_here(write_sweep(tmp_path / "s.yaml", small_sweep(data={"path": "photos"})), tmp_path / "runs")


def test_a_test_folder_that_was_added_is_no_class_and_the_layouts_warnings_are_shown(sweep, tmp_path):
    shutil.copytree(small_folder() / "bag", tmp_path / "photos/test")
    shutil.copytree(small_folder(), other := tmp_path / "other")
    shutil.copytree(small_folder() / "bag", other / "Bag")
    for images, said in {None: "'test' is the name of a split", other: "another spelling of their class"}.items():
        options = {"engine": InProcessEngine(), "reporter": (notes := Notes()), "mirrored": False}
        refit(str(sweep.folder), tmp_path / "model", images=images, epochs=1, **options)
        assert len(hpo.load_model(tmp_path / "model").classes) == 3 and said in notes


def test_the_winners_settings_are_trained_on_every_image_and_the_last_weights_exported(sweep, tmp_path):
    summary, ledger = refitted(sweep, tmp_path / "model")
    (trial,) = ledger.trials
    assert trial.config == Ledger(sweep.folder).trials[sweep.best.number].config
    assert "120 train, 0 val, 0 test" in ledger.sweep.task.description
    assert "has no test score of its own" in summary and f"{sweep.best.test_accuracy:.4f}" in summary
    assert trial.test is None and not any(name.startswith("val") for name in trial.history[-1].metrics)
    last = ledger.folder / "trials/0000" / trial.history[-1].weights.name
    assert find_model(tmp_path / "model").weights.read_bytes() == last.read_bytes()
    assert hpo.open_sweep(sweep.folder).best == sweep.best


def test_a_refit_keeps_the_sweeps_cuda_graphs(tmp_path):
    sweep = run_here(small_sweep({"epochs": 1}, cuda_graphs=True, budget={"trials": 1}), tmp_path)
    assert refitted(sweep, tmp_path / "model")[1].sweep.settings.cuda_graphs


def test_a_killed_refit_resumes_to_the_same_weights(sweep, tmp_path, monkeypatch):
    _, whole = refitted(sweep, tmp_path / "whole")
    shutil.rmtree(whole.folder)
    steps, advance = [], GradientDescent.advance

    def killed_once(learner, cooldown):
        steps.append(learner.step)
        if len(steps) == 20:
            raise Killed
        advance(learner, cooldown)

    monkeypatch.setattr(GradientDescent, "advance", killed_once)
    with pytest.raises(Killed):
        refitted(sweep, tmp_path / "resumed")
    refitted(sweep, tmp_path / "resumed")
    assert steps == [*range(20), *range(16, 24)]
    probabilities = (
        hpo.load_model(tmp_path / name).probabilities(small_folder() / "bag/0.png") for name in ("whole", "resumed")
    )
    assert next(probabilities).equal(next(probabilities))


def test_longer_training_changed_images_and_other_images_are_each_a_refit_of_their_own(sweep, tmp_path):
    assert refitted(sweep, tmp_path / "model", epochs=4)[1].trials[0].epochs_done == 4
    (tmp_path / "photos/bag/0.png").unlink()
    assert "on all 119 images" in refitted(sweep, tmp_path / "model", epochs=4)[0]
    shutil.copytree(small_folder(), tmp_path / "newer/seg_train")
    shutil.copytree(small_folder() / "bag", tmp_path / "newer/seg_train/purse")
    assert "on all 160 images" in refitted(sweep, tmp_path / "model", images=tmp_path / "newer")[0]
    assert hpo.load_model(tmp_path / "model").classes == ["bag", "purse", "sandal", "trouser"]


def test_a_folder_that_is_in_the_way_is_refused_before_any_training(sweep, tmp_path):
    with pytest.raises(InputError, match="not an exported model"):
        refitted(sweep, tmp_path / "photos")
    assert not list(sweep.folder.parent.glob("*-refit-*"))


def test_a_builder_is_refitted_with_the_code_that_won(tmp_path):
    sweep = run_here(builder_sweep(tmp_path, parameters={"lr": 0.01, "epochs": 1}), tmp_path / "runs")
    (tmp_path / "nets.py").write_text("raise SystemExit")
    refitted(sweep, tmp_path / "model")
    shutil.rmtree(tmp_path / "runs")
    assert len(hpo.load_model(tmp_path / "model").predict(small_folder() / "bag/0.png")) == 1


def test_a_probe_and_a_trial_of_no_fixed_length_get_a_number_of_epochs(tmp_path):
    probe = run_here(backbone_sweep({"fit_head": True, "freeze": 1}, name="probe"), tmp_path / "a")
    assert refitted(probe, tmp_path / "model")[1].trials[0].epochs_done == 1
    auto = run_here(
        small_sweep({"epochs": "auto", "lr": 0.01}, budget={"time": 30, "target": 0.4, "trials": 1}), tmp_path / "b"
    )
    config = refitted(auto, tmp_path / "model")[1].trials[0].config
    assert (config["schedule"], config["weight_averaging"], config["warmup_epochs"]) == ("constant", True, 1)
    assert (
        config["epochs"] - 1
        < max(auto.best.history, key=lambda result: result["val_accuracy"])["epoch"]
        <= config["epochs"]
    )
