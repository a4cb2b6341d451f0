"""What is marked `gpu` needs none of Ray, Optuna and MLflow: `pytest tests/vision/training -m gpu`."""

import pytest
import safetensors.torch
import torch

from hpo.models.weights import serialise
from hpo.vision.hyperparameters import OPTIMIZERS
from hpo.vision.training.trainer import DivergedError
from tests.support.training import SMALLEST, losses, sample, trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RANDOM = {"augmentation": "strong", "mixup": 0.2, "cutmix": 1.0, "dropout": 0.1, "grad_clip": 1.0}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", SMALLEST)
def test_each_family_learns_real_images(model, device):
    learner = trainer(model, device=device, images=sample(1000), optimizer="muon", lr=0.02)
    assert [learner.run_epoch(epoch) for epoch in (1, 2, 3)][-1].metrics["val_accuracy"] > 0.35  # Chance is 0.1.


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_learns_with_its_defaults(optimizer):
    (first, _), (last, _) = losses(trainer(images=sample(500), optimizer=optimizer), (1, 2))
    assert last < first - 0.03


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "optimizer", "precision"),
    [
        ("vit", "adamw", "bf16"),
        ("vit", "muon", "auto"),
        ("vit", "adam", "fp16"),
        ("resnet", "adamw", "auto"),
        ("resnet", "sgd", "fp32"),
        ("vgg", "rmsprop", "auto"),
        ("vgg", "muon", "fp32"),
    ],
)
def test_a_resumed_trial_has_an_uninterrupted_ones_losses(model, optimizer, precision, device):
    settings = {"device": device, "images": sample(96), "optimizer": optimizer, "precision": precision, **RANDOM}
    whole = trainer(model, **settings)
    whole.run_epoch(1)
    saved = serialise(whole.state(), {})
    expected = losses(whole, (2, 3))

    resumed = trainer(model, **settings)
    resumed.restore(safetensors.torch.load(saved))
    tolerance = 0 if device == "cpu" else 0.02  # Some GPU kernels add in any order.
    torch.testing.assert_close(losses(resumed, (2, 3)), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("epochs", [3, "auto"])
@pytest.mark.parametrize("model", SMALLEST)
def test_stopping_validating_and_resuming_at_every_step_changes_no_bit(model, epochs, device):
    settings = {"device": device, "images": sample(96), "epochs": epochs, **RANDOM}
    whole, saved = trainer(model, **settings), None
    for _ in range(5):  # An epoch has three steps.
        whole.train_step()
    for _ in range(5):
        resumed = trainer(model, **settings)
        if saved:
            resumed.restore(safetensors.torch.load(saved))
        resumed.train_step()
        with resumed.validation() as validate:
            validate(None, True)
        saved = serialise(resumed.state())
    expected, found = ({k: v for k, v in t.state().items() if not k.startswith("progress/")} for t in (whole, resumed))
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if device == "cpu" else 0.02)


def test_a_loss_that_is_not_finite_ends_the_epoch_at_once():
    doomed, calls = trainer(), []
    doomed.network.register_forward_hook(lambda module, inputs, logits: calls.append(1) or logits * float("nan"))
    with pytest.raises(DivergedError, match="training loss was nan in epoch 1"):
        doomed.run_epoch(1)
    assert len(calls) == 1


def test_a_last_batch_of_one_image_does_not_break_batch_norm():
    assert trainer("vgg", images=sample(33), layers=[64, *"MMMM", 64]).run_epoch(1).metrics["train_loss"] < 5


@pytest.mark.parametrize("augmentation", ["crop_flip", "strong"])
@pytest.mark.parametrize(("model", "optimizer"), [("vit", "muon"), ("resnet", "sgd"), ("vgg", "rmsprop")])
def test_a_pass_on_another_device_mixes_in_no_cpu_tensor_and_reads_nothing_back(model, optimizer, augmentation):
    """A meta tensor has no values to wait for, and refuses to be combined with a CPU tensor."""
    settings = RANDOM | {"augmentation": augmentation, "class_weights": "balanced", "optimizer": optimizer}
    assert trainer(model, device="meta", images=sample(64), **settings).train_pass(1).is_meta
