"""What is marked `gpu` needs none of Ray, Optuna and MLflow: `pytest tests/training -m gpu`."""

import pytest
import torch
from torch.backends import cudnn
from torch.utils._python_dispatch import TorchDispatchMode

from hpo.training.batch_loader import BatchLoader
from hpo.training.hyperparameters import OPTIMIZERS
from hpo.training.learner import DivergedError, create_learner, train_epoch
from tests.support.training import (
    DEVICES,
    SMALLEST,
    after_epoch,
    after_steps,
    built,
    learner_of,
    losses,
    sample,
    saved_state,
)

RANDOM = {"augmentation": "strong", "mixup": 0.2, "cutmix": 1.0, "dropout": 0.1, "grad_clip": 1.0}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", SMALLEST)
def test_each_family_learns_real_images(model, device):
    learner = learner_of(model, device=device, images=sample(1000), optimizer="muon", lr=0.02)
    assert [after_epoch(learner) for _ in range(3)][-1]["val_accuracy"] > 0.35  # Chance is 0.1.


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_learns_with_its_defaults(optimizer):
    (first, _), (last, _) = losses(learner_of(images=sample(500), optimizer=optimizer), 2)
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
    whole = learner_of(model, **settings)
    after_epoch(whole)
    saved = saved_state(whole)
    expected = losses(whole, 2)

    resumed = learner_of(model, **settings)
    resumed.restore(saved)
    tolerance = 0 if device == "cpu" else 0.02  # Some GPU kernels add in any order.
    torch.testing.assert_close(losses(resumed, 2), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("epochs", [3, "auto"])
@pytest.mark.parametrize("model", SMALLEST)
def test_stopping_validating_and_resuming_at_every_step_changes_no_bit(model, epochs, device):
    settings = {"device": device, "images": sample(96), "epochs": epochs, **RANDOM}
    whole, saved = learner_of(model, **settings), None
    for _ in range(5):  # An epoch has three steps.
        whole.advance()
    for _ in range(5):
        resumed = learner_of(model, **settings)
        if saved:
            resumed.restore(saved)
        after_steps(resumed, 1)
        saved = saved_state(resumed)
    expected, found = ({k: v for k, v in t.state().items() if not k.startswith("progress/")} for t in (whole, resumed))
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if device == "cpu" else 0.02)


def test_a_loss_that_is_not_finite_ends_the_epoch_at_once():
    doomed, calls = learner_of(), []
    doomed.model.network.register_forward_hook(lambda module, inputs, logits: calls.append(1) or logits * float("nan"))
    with pytest.raises(DivergedError, match="training loss was nan in epoch 1"):
        after_epoch(doomed)
    assert len(calls) == 1


def test_a_last_batch_of_one_image_does_not_break_batch_norm():
    assert after_epoch(learner_of("vgg", images=sample(33), layers=[64, *"MMMM", 64]))["train_loss"] < 5


class NoBlockingCopies(TorchDispatchMode):
    """Meta tensors refuse to be read. This also refuses a copy from the host that would wait for a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        if operation.__name__.startswith(("_amp_update_scale_", "_fused_")):  # These lack meta kernels.
            return arguments[0] if isinstance(arguments[0], torch.Tensor) else None
        result = operation(*arguments, **options)
        if operation is torch.ops.aten._to_copy.default and arguments[0].is_cpu and result.is_meta:
            assert options.get("non_blocking")
        return result


def every_kind_of_step(test):
    kinds = [
        ("vit", "muon", "strong"),
        ("vit", "adamw", "crop_flip"),
        ("resnet", "sgd", "crop_flip"),
        ("vgg", "rmsprop", "strong"),
    ]
    test = pytest.mark.parametrize(("model", "optimizer", "augmentation"), kinds)(test)
    return pytest.mark.parametrize("precision", ["fp32", "fp16"])(test)


BUSY = RANDOM | {"class_weights": "balanced", "crop_scale": 0.5, "weight_averaging": True}


@every_kind_of_step
def test_a_step_on_another_device_mixes_in_no_cpu_tensor_and_reads_nothing_back(
    model, optimizer, augmentation, precision
):
    settings = BUSY | {"augmentation": augmentation, "optimizer": optimizer, "precision": precision}
    learner = learner_of(model, device="meta", **settings)
    learner.model.dtype = torch.float32  # Meta tensors have no autocast. The loss is still scaled.
    with NoBlockingCopies():
        learner.advance()
    assert learner.step == 1
    assert ("scaler/scale" in learner._step.state()) == (precision == "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("resident", [True, False])
@every_kind_of_step
def test_no_step_waits_for_the_gpu(model, optimizer, augmentation, precision, resident):
    settings = BUSY | {"augmentation": augmentation, "optimizer": optimizer, "precision": precision}
    on_gpu = built(model, device="cuda", **settings)
    on_gpu.loader = BatchLoader(sample(), torch.device("cuda"), memory_fraction=float(resident))
    train_epoch(learner := create_learner(on_gpu))  # cuDNN's tuning waits.
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(learner.steps_per_epoch):
            learner.advance()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.recent_loss == pytest.approx(learner.fit(), rel=0.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_fp16_step_that_overflows_changes_nothing_but_the_scale(optimizer, device):
    learner = learner_of(device=device, optimizer=optimizer, precision="fp16", grad_clip=1.0)

    def step_changes():
        before = {name: tensor.clone() for name, tensor in learner.state().items()}
        learner.advance()
        return {name.split("/")[0] for name, tensor in before.items() if not tensor.equal(learner.state()[name])}

    scale = learner.state()["scaler/scale"].fill_(2.0**40)
    assert step_changes() == {"scaler", "progress"}
    assert scale == 2.0**39
    scale.fill_(256)
    assert step_changes() >= {"network", "optimizer"}


def test_a_trial_that_began_in_bf16_goes_on_in_fp16():
    began, resumed = learner_of(precision="bf16"), learner_of(precision="fp16")
    first = after_epoch(began)
    resumed.restore(saved_state(began))
    assert after_epoch(resumed)["train_loss"] < first["train_loss"]


def test_cudnn_is_tuned_for_full_training_batches_alone():
    learner, seen = learner_of(images=sample(80)), []
    learner.model.network.register_forward_hook(lambda _, inputs, __: seen.append((len(inputs[0]), cudnn.benchmark)))
    learner.model.network.head.weight.register_hook(lambda _: seen.append(("backward", cudnn.benchmark)))
    after_epoch(learner)
    assert seen[:6] == [(32, True), ("backward", True)] * 2 + [(16, False), ("backward", False)]
    assert not any(tuned for _, tuned in seen[6:])
