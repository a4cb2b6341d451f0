"""What is marked `gpu` needs none of Ray, Optuna and MLflow: `pytest tests/training -m gpu`."""

import pytest
import safetensors.torch
import torch
from torch.backends import cudnn
from torch.utils._python_dispatch import TorchDispatchMode

from hpo.models.weights import serialise
from hpo.training.batch_loader import BatchLoader
from hpo.training.hyperparameters import OPTIMIZERS
from hpo.training.trainer import DivergedError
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


class NoBlockingCopies(TorchDispatchMode):
    """Meta tensors refuse to be read. This also refuses a copy from the host that would wait for a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        if operation.__name__ in ("_amp_update_scale_.default", "_fused_sgd_.default"):  # These have no meta kernel.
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
    learner = trainer(model, device="meta", **settings)
    learner.dtype = torch.float32  # Meta tensors have no autocast. The loss is still scaled.
    with NoBlockingCopies():
        learner.train_step()
    assert learner.step == 1
    assert learner.scaler.is_enabled() == (precision == "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("resident", [True, False])
@every_kind_of_step
def test_no_step_waits_for_the_gpu(model, optimizer, augmentation, precision, resident):
    learner = trainer(
        model, device="cuda", **BUSY | {"augmentation": augmentation, "optimizer": optimizer, "precision": precision}
    )
    learner.loader = BatchLoader(sample(), torch.device("cuda"), memory_fraction=float(resident))
    learner.train_pass(1)  # cuDNN's tuning waits.
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.train_pass(2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.recent_loss == pytest.approx(learner.loss, rel=0.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_fp16_step_that_overflows_changes_nothing_but_the_scale(optimizer, device):
    learner = trainer(device=device, optimizer=optimizer, precision="fp16", grad_clip=1.0)

    def step_changes():
        before = {name: tensor.clone() for name, tensor in learner.state().items()}
        learner.train_step()
        return {name.split("/")[0] for name, tensor in before.items() if not tensor.equal(learner.state()[name])}

    learner.scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-32)
    assert step_changes() == {"scaler", "progress"}
    assert learner.scaler.get_scale() == 256
    assert step_changes() >= {"network", "optimizer"}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fp16_trains_the_same_if_torchs_scaler_skips_the_steps_itself(optimizer):
    asked, ignored = (trainer(images=sample(96), optimizer=optimizer, precision="fp16") for _ in range(2))
    ignored.optimizer._step_supports_amp_scaling = False
    for each in (asked, ignored):
        each.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
        each.train_pass(1)
    torch.testing.assert_close(asked.weights(), ignored.weights())


def test_cudnn_is_tuned_for_full_training_batches_alone():
    learner, seen = trainer(images=sample(80)), []
    learner.network.register_forward_hook(lambda _, inputs, __: seen.append((len(inputs[0]), cudnn.benchmark)))
    learner.network.head.weight.register_hook(lambda _: seen.append(("backward", cudnn.benchmark)))
    learner.run_epoch(1)
    assert seen[:6] == [(32, True), ("backward", True)] * 2 + [(16, False), ("backward", False)]
    assert not any(tuned for _, tuned in seen[6:])
