"""Ray counts a GPU that torch cannot use, as it does with an old driver."""

import pytest

from hpo import open_sweep
from hpo.core.errors import DeviceError
from hpo.core.job import Job, JobStatus
from hpo.core.task import WorkerResources
from hpo.engine.ray_engine import RayEngine
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.runner import run_sweep
from tests.support.devices import nvidia_smi, one_core, without_a_gpu
from tests.support.sweeps import Notes, function_sweep, run_here, small_sweep

pytestmark = without_a_gpu


def test_the_run_stops_at_its_first_worker_with_the_reason_and_the_remedy_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "NVIDIA A100, 8.0, 535.104.05, 40960 MiB"))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    reason_and_remedy = r"(?s)cannot train on cuda:0: \w.*uv pip install .*cu126.*gpus_per_trial"
    with one_core(), pytest.raises(DeviceError, match=reason_and_remedy):
        run_sweep(small_sweep(), tmp_path, engine=RayEngine(None), reporter=(notes := Notes()), mirrored=False)
    assert "Trials: 1 at a time" in notes, "Ray has been given only the core that is allowed"
    assert "warning" not in notes
    assert [trial.state for trial in open_sweep(tmp_path / "small").trials] == ["paused"]
    assert run_here(small_sweep(), tmp_path).trials[0].history


@pytest.mark.usefixtures("trusted_import")
def test_a_function_that_has_imported_torch_is_not_started(tmp_path):
    plan = make_plan(*read_sweep(function_sweep(tmp_path, "resuming"), ()), Notes())
    runner = plan.task.runner_factory(None)(WorkerResources(cpus=1, gpus=1, scratch=tmp_path))
    result = runner.run(Job(0, 1, {}, 0, (), (), 1), checkpoints=None, should_continue=None)
    assert result.status is JobStatus.BAD_DEVICE
    assert "cannot train on cuda:0" in result.error
