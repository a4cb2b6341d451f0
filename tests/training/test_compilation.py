"""Most tests use a backend that traces as Inductor does, and generates no code."""

import shutil
from functools import partial

import pytest
import safetensors.torch
import torch
from torch._dynamo.utils import counters

from hpo.models.weights import serialise
from hpo.training import compilation
from hpo.training.compilation import Compiler, NotCompiledError
from tests.support.training import SMALLEST, losses, sample, trainer

NETS = """
import torch
from torch import nn

class Net(nn.Linear):
    def forward(self, images):
        if self.quirk == "branches" and images.sum() > 0:
            images = -images
        if self.quirk == "counts":
            self.calls += 1
        return super().forward(images.flatten(1)) / self.calls

def build(image_size, channels, num_classes, quirk: str = "none"):
    net = Net(channels * image_size**2, num_classes)
    net.quirk, net.calls = quirk, 1
    return net
"""
linear = partial(trainer, "nets.py:build", source=NETS, precision="fp32")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def compiled(learner, compiler, **options):
    learner.compile(partial(compiler.compile, learner.config["model"], **options))
    return learner


def graphs():
    return counters["stats"]["unique_graphs"]


def test_a_compiled_trial_trains_as_an_eager_one_and_the_check_leaves_no_trace():
    settings = {"images": sample(80), "precision": "fp32", "optimizer": "sgd", "mixup": 0.2, "cutmix": 1.0}
    eager, learner = trainer("resnet", **settings), compiled(trainer("resnet", **settings), Compiler("aot_eager"))
    torch.testing.assert_close(learner.state(), eager.state(), rtol=0, atol=0)
    torch.testing.assert_close(losses(learner, (1, 2)), losses(eager, (1, 2)), rtol=1e-4, atol=0)
    assert graphs() == 1


def test_new_jobs_and_training_settings_compile_nothing_and_every_full_batch_runs_compiled():
    runs = []
    compiler = Compiler(lambda graph, _: lambda *inputs: runs.append(1) or graph(*inputs))
    changes = [{}, {"lr": 0.1}, {"optimizer": "muon", "weight_decay": 0.3, "label_smoothing": 0.2}]
    for seed, change in enumerate([*changes, {"augmentation": "strong", "mixup": 0.2, "cutmix": 1.0}]):
        learner = compiled(trainer(images=sample(80), seed=seed, dropout=0.1, **change), compiler)
        runs.clear()
        losses(learner, (1, 2))
        assert len(runs) == 4, "two batches of 32 in each epoch, and not the one of 16"
    assert graphs() == 1


def test_a_worker_keeps_more_networks_than_torchs_default_of_eight():
    compiler = Compiler("eager")
    for batch_size in [*range(2, 12), 2]:
        compiled(linear(batch_size=batch_size), compiler)
    assert graphs() == 10


def test_a_compiled_trial_resumes_exactly_inside_an_epoch():
    compiler = Compiler("eager")
    whole, stopped, resumed = (compiled(trainer(dropout=0.2, drop_path=0.2), compiler) for _ in range(3))
    whole.train_pass(1)
    stopped.train_step()
    resumed.restore(safetensors.torch.load(serialise(stopped.state())))
    for _ in range(whole.steps_per_epoch - 1):
        resumed.train_step()
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)


def miscompiled(change):
    return lambda graph, _: lambda *inputs: [change(output) for output in graph(*inputs)]


def no_compiler(graph, inputs):
    raise RuntimeError("No working C++ compiler found.")


@pytest.mark.parametrize(
    ("backend", "quirk", "reason"),
    [
        (miscompiled(lambda logits: 1.05 * logits), "none", "differ from those of eager mode"),
        (miscompiled(lambda logits: 1.05 * logits - 0.05 * logits.detach()), "none", "differ from"),
        (miscompiled(lambda logits: logits * torch.nan), "none", "differ from"),
        (no_compiler, "none", r"No working C\+\+ compiler found"),
        ("eager", "branches", "Data-dependent branching"),
        ("eager", "counts", "differ from|recompile"),
    ],
    ids=["logits", "gradients alone", "NaN", "no compiler", "untraceable", "changes itself"],
)
def test_what_cannot_be_compiled_right_is_named_and_is_not_tried_again(backend, quirk, reason):
    compiler = Compiler(backend)
    with pytest.raises(NotCompiledError, match=reason):
        compiled(learner := linear(quirk=quirk), compiler)
    counters.clear()
    with pytest.raises(NotCompiledError, match=reason):
        compiled(linear(quirk=quirk, batch_size=8), compiler)
    assert learner.run_epoch(1).metrics["train_loss"] < 3
    assert not counters["frames"]


def test_a_batch_that_does_not_fit_is_left_to_micro_batches():
    def at_most_nine(module, inputs):
        if len(inputs[0]) > 9:
            raise torch.OutOfMemoryError

    compiler, cramped = Compiler("eager"), linear()
    cramped.normalise.register_forward_pre_hook(at_most_nine)
    with pytest.raises(NotCompiledError, match="does not fit in memory"):
        compiled(cramped, compiler)
    assert cramped.run_epoch(1).metrics["micro_batch_size"] == 8
    compiled(linear(), compiler)
    assert graphs() == 1


def test_with_little_time_left_only_earlier_code_is_used():
    compiler = Compiler("eager")
    with pytest.raises(NotCompiledError, match="Too little of the time budget"):
        compiled(linear(), compiler, reuse_only=True)
    compiled(linear(), compiler)
    compiled(linear(lr=0.1), compiler, reuse_only=True)
    assert graphs() == 1


def test_compiled_code_is_dropped_before_torch_would_stop_recording_cuda_graphs(monkeypatch):
    monkeypatch.setattr(compilation, "_JOBS_PER_RESET", 3)
    compiler = Compiler("eager")
    assert [compiled(linear(), compiler) and graphs() for _ in range(4)] == [1, 1, 2, 2]


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_trains_as_eager_mode_does():
    found = losses(compiled(linear(), Compiler()), (1, 2))
    torch.testing.assert_close(found, losses(linear(), (1, 2)), rtol=1e-4, atol=0)
    assert counters["inductor"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("model", SMALLEST)
def test_two_jobs_learn_in_cuda_graphs_from_one_compilation(model, precision):
    compiler, settings = Compiler(), {"images": sample(1000), "optimizer": "muon", "precision": precision}
    for lr in (0.02, 0.015):
        learner = compiled(trainer(model, device="cuda", lr=lr, dropout=0.05, **settings), compiler)
        assert [learner.run_epoch(epoch) for epoch in (1, 2, 3)][-1].metrics["val_accuracy"] > 0.35
    with torch.profiler.profile() as profile:
        learner.train_step()
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) >= 2, "forward and backward"
    assert graphs() == 1
