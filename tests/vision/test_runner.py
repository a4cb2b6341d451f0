from functools import partial

import pytest
import torch

from hpo.core.errors import InputError
from hpo.core.job import Phase
from hpo.storage.transfer import CheckpointActor
from hpo.sweep.plan import read_sweep
from hpo.training import evaluation
from hpo.training.compilation import Compiler
from tests.support.sweeps import Notes, curves, function_sweep, run_here, small_sweep


@pytest.fixture
def compile_with(monkeypatch):
    torch.compiler.reset()
    return lambda backend: monkeypatch.setattr("hpo.vision.runner.Compiler", partial(Compiler, backend))


def test_compile_can_be_turned_on_halfway_and_compiles_once_for_all_jobs(compile_with, tmp_path, monkeypatch):
    graphs, phases = [], []
    compile_with(lambda graph, _: graphs.append(graph) or graph)
    expected = run_here(small_sweep(), tmp_path / "eager")
    run_here(small_sweep(), tmp_path, jobs=2)
    monkeypatch.setattr(CheckpointActor, "heartbeat", lambda *arguments: phases.append(arguments[-1].phase))
    resumed = run_here(small_sweep(compile=True), tmp_path, notes=(notes := Notes()))
    assert curves(resumed) == curves(expected)
    assert (len(graphs), phases[0]) == (1, Phase.COMPILING)
    assert "Changed compile: false -> true" in notes
    assert "warning" not in notes


@pytest.mark.parametrize(("budget", "reason"), [({}, "ZeroDivisionError"), ({"time": 100}, "Too little of the time")])
def test_a_sweep_that_cannot_compile_warns_once_and_trains_eagerly(budget, reason, compile_with, clock, tmp_path):
    compile_with(lambda graph, _: 1 / 0)
    done = run_here(small_sweep(compile=True, budget={"trials": 3, **budget}), tmp_path, notes=(notes := Notes()))
    (warning,) = (line for line in notes.lines if line.startswith("warning: vit is trained without `compile`."))
    assert reason in warning
    assert done.best.test_accuracy is not None


@pytest.mark.parametrize("setting", [{"compile": True}, {"cuda_graphs": True}, {"checkpoint_interval": "1m"}])
def test_a_function_sweep_refuses_the_settings_of_image_training(setting, tmp_path):
    with pytest.raises(InputError, match=rf"{next(iter(setting))}.*This is for image sweeps.*in your code"):
        read_sweep(function_sweep(tmp_path, "train", **setting), ())


def test_cuda_graphs_on_a_cpu_are_named_once_as_having_no_effect(tmp_path):
    run_here(small_sweep(cuda_graphs=True, budget={"trials": 2}), tmp_path, notes=(notes := Notes()))
    assert sum(line.startswith("warning: `cuda_graphs` has no effect") for line in notes.lines) == 1


def test_the_test_alone_runs_in_fp32_without_tf32(tmp_path, monkeypatch):
    seen, predict = [], evaluation.predict

    def recorded(model, inputs, rows, dtype):
        seen.append((dtype, torch.backends.cudnn.conv.fp32_precision))
        return predict(model, inputs, rows, dtype)

    monkeypatch.setattr(evaluation, "predict", recorded)
    run_here(small_sweep({"precision": "bf16", "epochs": 1}, budget={"trials": 1}), tmp_path)
    assert seen == [(torch.bfloat16, "tf32"), (torch.float32, "ieee")]
