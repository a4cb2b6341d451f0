"""Most tests use a backend that traces as Inductor does, and generates no code."""

import shutil
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from hpo.training.compilation import Compiler
from hpo.training.inputs import plain_images
from hpo.training.learner import create_learner, train_epoch
from tests.support.backbones import built_backbone
from tests.support.training import SMALLEST, after_epoch, after_steps, built, losses, sample, saved_state

NETS = """
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, images):
        if self.quirk == "branches" and images.sum() > 0:
            images = -images
        if self.quirk == "counts":
            self.calls += 1
        return super().forward(images.flatten(1)) / self.calls

def build(image_size, channels, num_classes, quirk: str = "none"):
    net = Net(nn.Linear(channels * image_size**2, num_classes))
    if quirk == "stateful":
        net.extend([nn.BatchNorm1d(num_classes), nn.Dropout(0.2)])
    net.quirk, net.calls = quirk, 1
    return net
"""
linear = partial(built, "nets.py:build", source=NETS, precision="fp32")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def compiled(model, compiler, warn=pytest.fail, reuse_only=False, **options):
    return create_learner(model, compiler=partial(compiler.compile, warn=warn, reuse_only=reuse_only), **options)


def warning_of(model, compiler, **options):
    warnings = []
    learner = compiled(model, compiler, warnings.append, **options)
    assert after_epoch(learner)["train_loss"] < 3
    return " ".join(warnings)


def graphs():
    return counters["stats"]["unique_graphs"]


def counting(runs):
    return Compiler(lambda graph, _: lambda *inputs: runs.append(1) or graph(*inputs))


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("family", SMALLEST)
def test_compiled_logits_and_gradients_are_eager_modes(family, device, backend):
    model = built(family, device=device, precision="fp32", batch_size=4, dropout=0.0)
    images, weights = plain_images(model, model.loader.rows("train")[:4]), list(model.network.parameters())
    found, expected = Compiler(backend).compile(model, warn=pytest.fail)(images), model.network(images)
    assert found.dist(expected) <= 0.01 * expected.norm()
    gradients = [torch.autograd.grad(logits.square().sum(), weights) for logits in (found, expected)]
    found, expected = (torch.cat([gradient.flatten() for gradient in each]) for each in gradients)
    assert found.dist(expected) <= 0.01 * expected.norm()
    assert graphs() == 1


def test_compiling_leaves_no_trace_and_a_compiled_trial_resumes_exactly_inside_an_epoch():
    compiler = Compiler("eager")
    whole, stopped, resumed = (compiled(linear(quirk="stateful"), compiler) for _ in range(3))
    torch.testing.assert_close(whole.state(), create_learner(linear(quirk="stateful")).state(), rtol=0, atol=0)
    train_epoch(whole)
    stopped.advance()
    resumed.restore(saved_state(stopped))
    train_epoch(resumed)
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)


def test_new_jobs_and_training_settings_compile_nothing_and_every_full_batch_runs_compiled():
    compiler = counting(runs := [])
    changes = [{}, {"lr": 0.1}, {"optimizer": "muon", "weight_decay": 0.3, "label_smoothing": 0.2}]
    for seed, change in enumerate([*changes, {"augmentation": "strong", "mixup": 0.2, "cutmix": 1.0}]):
        learner = compiled(linear(quirk="stateful", images=sample(80), seed=seed, **change), compiler)
        runs.clear()
        losses(learner, 2)
        assert len(runs) == 4, "two batches of 32 in each epoch, and not the one of 16"
    assert graphs() == 1


def test_a_worker_keeps_more_networks_than_torchs_default_of_eight():
    compiler = Compiler("eager")
    for batch_size in [*range(2, 11), 2]:
        compiled(linear(batch_size=batch_size), compiler)
    assert graphs() == 9


@pytest.mark.parametrize(
    ("settings", "compiled_steps"),
    [({"freeze": 0.5, "hflip": True}, 2), ({"freeze": 0.5}, 0), ({"freeze": 1, "fit_head": True}, 0)],
)
def test_only_a_trial_whose_steps_run_the_whole_network_is_compiled(settings, compiled_steps):
    runs = []
    learner = create_learner(
        built_backbone(**settings), compiler=lambda model: lambda images: runs.append(1) or model.network(images)
    )
    after_steps(learner, 2)
    assert len(runs) == compiled_steps


def no_compiler(graph, inputs):
    raise RuntimeError("No working C++ compiler found.")


@pytest.mark.parametrize(
    ("backend", "quirk", "reason"),
    [
        (no_compiler, "none", "No working C++ compiler found"),
        ("eager", "branches", "Data-dependent branching"),
        ("eager", "counts", "recompile"),
    ],
    ids=["no compiler", "untraceable", "changes itself"],
)
def test_what_cannot_be_compiled_is_named_and_is_not_tried_again(backend, quirk, reason):
    compiler = Compiler(backend)
    assert reason in warning_of(linear(quirk=quirk), compiler)
    counters.clear()
    assert reason in warning_of(linear(quirk=quirk, batch_size=8), compiler)
    assert not counters["frames"]


def test_a_batch_that_does_not_fit_is_left_to_micro_batches():
    def at_most_nine(module, inputs):
        if len(inputs[0]) > 9:
            raise torch.OutOfMemoryError

    compiler, cramped = Compiler("eager"), linear()
    cramped.normalise.register_forward_pre_hook(at_most_nine)
    assert "does not fit in memory" in warning_of(cramped, compiler)
    assert cramped.micro_batch.size == 8
    compiled(linear(), compiler)
    assert graphs() == 1


def test_with_little_time_left_only_earlier_code_is_used():
    compiler = Compiler("eager")
    assert "Too little of the time budget" in warning_of(linear(), compiler, reuse_only=True)
    compiled(linear(), compiler)
    compiled(linear(lr=0.1), compiler, reuse_only=True)
    assert graphs() == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_trains_as_eager_mode_does():
    found = losses(compiled(linear(), Compiler()), 2)
    torch.testing.assert_close(found, losses(create_learner(linear()), 2), rtol=1e-4, atol=0)
    assert counters["inductor"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("family", SMALLEST)
def test_two_jobs_learn_from_one_compilation_with_one_graph_for_each_step(family, precision):
    compiler, settings = Compiler(), {"images": sample(1000), "optimizer": "muon", "precision": precision}
    for lr in (0.02, 0.015):
        learner = compiled(built(family, device="cuda", lr=lr, dropout=0.05, **settings), compiler, cuda_graphs=True)
        assert [after_epoch(learner) for _ in range(3)][-1]["val_accuracy"] > 0.35
    with torch.profiler.profile() as profile:
        learner.advance()
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 1
    assert graphs() == 1
