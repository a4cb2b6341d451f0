"""Each test runs on a simulated graph on the CPU, and on a real one where there is a GPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from hpo.models.registry import MODEL_CLASSES
from hpo.training import step
from hpo.training.batch_loader import BatchLoader
from hpo.training.frozen_features import FrozenFeatures
from hpo.training.gradient_descent import GradientDescent
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.training.optimizer import Optimizer
from tests.support.backbones import HF_KINDS, built_backbone
from tests.support.graphs import simulate_cuda_graphs
from tests.support.training import DEVICES, after_steps, built, sample, saved_state, scored

NETS = """
import random
import torch
from torch import nn

class Net(nn.Linear):
    def forward(self, images):
        if self.quirk == "branches" and images.sum() > 0:
            images = -images
        if self.quirk == "draws":
            images = images * random.random()
        if self.quirk == "counts":
            self.calls += 1
        if self.quirk == "replaces":
            self.mean = 0.9 * self.mean + 0.1 * images.mean()
        return super().forward(images.flatten(1) - self.mean) / self.calls

def build(image_size, channels, num_classes, quirk: str = "none"):
    net = Net(channels * image_size**2, num_classes)
    net.quirk, net.calls = quirk, 1
    net.register_buffer("mean", torch.zeros(()))
    return net
"""
SMALL = {"batch_size": 8, "epochs": 2, "warmup_epochs": 1, "weight_averaging": True, "precision": "fp32"}
linear = partial(built, "nets.py:build", source=NETS)
CASES = {
    **{family: partial(built, family, dropout=0.1) for family in MODEL_CLASSES},
    "bf16": partial(built, precision="bf16"),
    "vit with all its options": partial(built, conv_stem=True, drop_path=0.2, attention_dropout=0.1, pool="mean"),
    **{name: partial(built, "vgg", optimizer=name, grad_clip=1.0, weight_decay=0.1) for name in OPTIMIZERS},
    **{f"{name} in fp16": partial(built, depth=1, optimizer=name, precision="fp16") for name in OPTIMIZERS},
    **{kind: partial(linear, augmentation=kind) for kind in TRAINING["augmentation"].choices},
    "flips and colours": partial(linear, hflip=True, vflip=True, rot90=True, color_jitter=0.3),
    "resized crops": partial(linear, crop_scale=0.3, image_size=14),
    "resizing": partial(linear, image_size=14),
    "mixup and cutmix": partial(linear, mixup=0.5, cutmix=1.0, class_weights="balanced"),
}


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return request.param


@pytest.fixture
def replays(device, monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(graph) or replay(graph))
    return calls


def small(make, device, images=40, **settings):
    """Five steps make an epoch."""
    own = {name: value for name, value in SMALL.items() if name not in make.keywords}
    return partial(make, device=device, images=sample(images), **own | settings)


def trained(model, steps=5, **options):
    learner = GradientDescent(model, **options)
    list(learner.set_up())
    for _ in range(steps):
        learner.advance()
    return learner


def assert_same(found, expected):
    """On a GPU some kernels add in any order, so there a hundredth of the weights may lie apart."""
    if found.model.device.type == "cpu":
        return torch.testing.assert_close(found.state(), expected.state(), rtol=0, atol=0)
    weights = [
        torch.nn.utils.parameters_to_vector(w.contiguous() for w in e.model.network.parameters())
        for e in (found, expected)
    ]
    assert (weights[0] - weights[1]).abs().gt(1e-4).float().mean() < 0.01
    assert found.fit() == pytest.approx(expected.fit(), rel=1e-2)
    return None


def assert_replays_are_eager_steps(make, steps=5):
    captured = trained(make(), steps, cuda_graphs=True, warn=pytest.fail)
    assert_same(captured, trained(make(), steps))


@pytest.mark.parametrize("case", CASES)
def test_replays_give_the_weights_of_eager_steps(case, device, replays):
    assert_replays_are_eager_steps(small(CASES[case], device))
    assert len(replays) == 3


@pytest.mark.parametrize(
    ("kind", "settings", "is_cached"),
    [
        *((kind, {"freeze": 0, "hflip": True}, False) for kind in HF_KINDS),
        *((kind, {"freeze": 0.2, "hflip": True, "drop_path": 0.1}, False) for kind in ("dinov2", "test_vit")),
        *((kind, {"freeze": 0.5, "drop_path": 0.1}, True) for kind in ("dinov2", "test_resnet")),
        ("dinov2", {"freeze": 0.5, "patch_dropout": 0.5}, False),
        ("dinov2", {"freeze": 0.5, "features": "multi_layer"}, False),
        ("vit", {"freeze": 1, "dropout": 0.1}, True),
    ],
    ids=str,
)
def test_a_backbone_is_replayed_on_pixels_and_on_cached_features(kind, settings, is_cached, device, replays):
    make = partial(
        built_backbone, kind, BatchLoader(sample(40), torch.device(device)), layer_decay=0.8, **SMALL, **settings
    )
    captured = trained(make(), 4, cuda_graphs=True, warn=pytest.fail)
    assert_same(captured, trained(make(), 4))
    assert (len(replays), isinstance(captured._training, FrozenFeatures)) == (2, is_cached)


def test_several_labels_for_each_image_are_replayed(device):
    images = sample(40)
    images = replace(images, labels=np.eye(10, dtype=np.float32)[images.labels])
    assert_replays_are_eager_steps(partial(linear, device=device, images=images, mixup=0.5, **SMALL))


@pytest.mark.parametrize("fault", ["learning rate", "mixing"])
def test_the_check_notices_a_number_that_the_capture_has_fixed(fault, device, monkeypatch):
    drawn, update, mix = [], Optimizer.step, step.mix
    scalars = step.Step.scalars
    monkeypatch.setattr(step.Step, "scalars", lambda *given: drawn.append(scalars(*given)) or drawn[-1])

    def from_python(index):
        return torch.full((), drawn[-1].numpy()[index].item(), device=device)

    if fault == "mixing":
        monkeypatch.setattr(step, "mix", lambda images, blend, *square: mix(images, from_python(2), *square))
    else:
        monkeypatch.setattr(Optimizer, "step", lambda self, factor, found_inf: update(self, from_python(0), found_inf))
    with pytest.raises(AssertionError):
        assert_replays_are_eager_steps(small(linear, device, mixup=1.0))


def test_an_epochs_last_smaller_batch_gets_a_graph_of_its_own(device, replays):
    assert_replays_are_eager_steps(small(linear, device, images=20, epochs=4, augmentation="crop_flip"), 12)
    assert (len(replays), len(set(replays))) == (8, 2)


def test_validating_and_resuming_between_replays_change_nothing(device):
    make = small(CASES["resnet"], device, augmentation="crop")
    stopped = trained(make(), 3, cuda_graphs=True)
    scored(stopped)
    stopped.advance()
    state = saved_state(stopped)
    resumed = GradientDescent(make(), cuda_graphs=True)
    resumed.restore(state)
    found, expected = after_steps(resumed, 4), scored(trained(make(), 8))
    assert found["val_loss"] == pytest.approx(expected["val_loss"], rel=0 if device == "cpu" else 1e-2)


@pytest.mark.gpu
def test_images_that_do_not_fit_on_the_gpu_are_replayed(monkeypatch):
    monkeypatch.setattr("hpo.training.batch_loader._MAX_GPU_MEMORY_FRACTION", 0)
    monkeypatch.setattr("hpo.training.read_ahead._SMALLEST_BATCH_BYTES", 0)
    assert_replays_are_eager_steps(small(linear, "cuda", crop_scale=0.5), 10)


def cramped(model, fits):
    def hook(module, inputs):
        if not fits(len(inputs[0])):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.network.register_forward_pre_hook(hook)
    return model


def test_the_micro_batch_is_chosen_before_the_capture(device, replays):
    assert_replays_are_eager_steps(lambda: cramped(small(linear, device)(), lambda images: images <= 4))
    assert len(replays) == 3


@pytest.mark.parametrize(
    ("failing_pass", "reason"), [(3, "The capture failed: CUDA out of memory."), (4, "Its graph leaves too little")]
)
def test_a_graph_that_does_not_fit_gives_way_to_eager_steps_of_the_whole_batch(failing_pass, reason, device):
    make, passes, warnings = small(linear, device, images=36, augmentation="crop"), [], []
    model = cramped(make(), lambda images: passes.append(images) or len(passes) != failing_pass)
    found = trained(model, 8, cuda_graphs=True, warn=warnings.append)
    assert [reason in warning for warning in warnings] == [True]
    assert model.micro_batch.size == 8
    if failing_pass == 3:  # Otherwise the failed step has drawn random numbers.
        assert_same(found, trained(make(), 8))


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("branches", "waits for the GPU"),
        ("draws", "draws random numbers on the host"),
        ("counts", "changes a module's attribute"),
        ("replaces", "replaces a module's tensor"),
    ],
)
def test_a_builder_that_cannot_be_captured_runs_eagerly_and_says_why(quirk, reason, device, replays):
    make, warnings = small(linear, device, quirk=quirk), []
    assert_same(trained(make(), cuda_graphs=True, warn=warnings.append), trained(make()))
    (warning,) = warnings
    assert warning.startswith(f"nets.py:build is trained without `cuda_graphs`. Its step {reason}")
    assert not replays


@pytest.mark.gpu
def test_the_gpu_goes_on_working_after_cuda_has_refused_a_capture():
    make, warnings = small(linear, "cuda", augmentation="crop"), []
    model = make()
    model.network.register_forward_pre_hook(
        lambda _, inputs: print(inputs[0].sum().item()) if torch.cuda.is_current_stream_capturing() else None
    )
    assert_same(trained(model, cuda_graphs=True, warn=warnings.append), trained(make()))
    assert ["The capture failed" in warning for warning in warnings] == [True]
    assert_replays_are_eager_steps(make)
