"""Sweeps on a Ray that the caller started, with two logical GPUs."""

import json
import os
import signal
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray

import hpo
from experiments.chaos.audit import Audit
from hpo.core.errors import InputError
from hpo.engine.cluster import private_ray
from tests.support.processes import wait_for
from tests.support.sweeps import function_sweep, journal, witnessed_sweep, write_sweep

FAULTS = ["none", "dies_once", "always_dies", "hungry", "insatiable", "nan"]


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 2, "GPU": 2}))
        patch.setenv("HPO_LOGICAL_GPUS", "1")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
        with private_ray(Path(scratch)):
            yield


def test_short_jobs_keep_one_actor_on_each_gpu_and_an_interrupt_ends_both(tmp_path):
    audit = Audit(tmp_path / "evidence.jsonl")

    def interrupt_when_both_work():
        try:
            wait_for(lambda: sum(n > 20 for n in Counter(entry["gpu"] for entry in audit.entries()).values()) == 2)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        waiting = pool.submit(interrupt_when_both_work)
        hpo.run(witnessed_sweep(tmp_path, budget={"trials": 5000}), tmp_path)
    waiting.result()
    workers = {(entry["gpu"], entry["pid"]) for entry in audit.entries()}
    assert sorted(gpu for gpu, _ in workers) == ["0", "1"]
    wait_for(lambda: not any(psutil.pid_exists(pid) for _, pid in workers))
    wait_for(lambda: ray.available_resources().get("GPU") == 2)


def test_a_cluster_that_cannot_grow_refuses_at_once_what_no_node_has(tmp_path):
    with pytest.raises(InputError, match="no machine offers more than 2"):
        hpo.run(witnessed_sweep(tmp_path, resources={"cpus_per_trial": 3}), tmp_path)


def test_each_kind_of_failure_ends_under_its_own_name(tmp_path, monkeypatch):
    monkeypatch.setattr("hpo.sweep.failures.WORKER_RETRIES", 1)  # Each retry starts a process.
    search = {"sampler": "grid", "early_stopping": "none"}
    sweep = witnessed_sweep(tmp_path, {"fault": FAULTS, "lr": 1e-3}, budget={"trials": 9}, search=search)
    done = hpo.run(sweep, tmp_path)
    assert {trial.params["fault"]: (trial.state, trial.value is None) for trial in done.trials} == {
        "none": ("completed", False),
        "dies_once": ("completed", False),
        "always_dies": ("failed", True),
        "hungry": ("completed", False),
        "insatiable": ("out_of_memory", True),
        "nan": ("diverged", True),
    }
    begun = {fault: [] for fault in FAULTS}
    for entry in Audit(tmp_path / "evidence.jsonl").entries():
        begun[done.trials[entry["trial"]].params["fault"]] += [entry["epoch"]] * (entry["event"] == "begun")
    assert (begun["dies_once"], begun["always_dies"]) == ([1, 2, 2, 3], [1, 1])


@pytest.mark.usefixtures("trusted_import")
def test_a_crash_is_named_and_not_repeated_and_a_leaking_worker_is_replaced(tmp_path, capfd):
    parameters = {"epochs": 1, "lr": [1, 2, 3, 4, 5, 6]}
    sections = {"search": {"sampler": "grid"}, "resources": {"max_concurrent": 1, "gpus_per_trial": 0}}
    trials = hpo.run(function_sweep(tmp_path, "crashing_or_leaking", parameters, **sections), tmp_path).trials
    assert [trial.state for trial in trials] == ["failed"] * 2 + ["completed"] * 4
    assert trials[1].error.endswith("The worker crashed with SIGSEGV (Segmentation fault).")
    assert 'functions.py", line' in trials[1].error
    assert capfd.readouterr().err.count("died, and the trial starts again") == 1
    first, _, third, fourth = (trial.history[0]["pid"] for trial in trials[2:])
    assert first == third != fourth, "two leaks of 300 MB after a worker's first job are past the limit"
    assert trials[2].history[0]["gpus"] == "", "a trial that has no GPU sees none"


@pytest.mark.usefixtures("trusted_import")
def test_a_function_with_checkpoints_is_paused_on_its_own_gpu_and_one_without_is_stopped(tmp_path):
    # One sweep has both: with `every` beyond the epochs, the function never saves.
    done = hpo.run(
        function_sweep(tmp_path, "resuming", {"every": [1, 99], "tree": True}, budget={"trials": 24}), tmp_path
    )
    states = {every: {t.state for t in done.trials if t.params["every"] == every} - {"completed"} for every in (1, 99)}
    assert states == {1: {"paused"}, 99: {"stopped"}}
    assert journal(tmp_path) == {trial.number: list(range(1, len(trial.history) + 1)) for trial in done.trials}
    assert {result["gpu"] for trial in done.trials for result in trial.history} <= {"0", "1"}
    assert {result["nice"] for trial in done.trials for result in trial.history} == {os.nice(0)}
    assert {result["spins"] for trial in done.trials for result in trial.history} == {"2000"}
    assert all(trial.mlflow_run_id for trial in done.trials)


def test_a_trial_that_hangs_is_stopped_and_named_and_the_sweep_goes_on(tmp_path, capfd):
    search, budget = {"sampler": "grid", "early_stopping": "none"}, {"trials": 3, "stall_timeout": "10s"}
    faults = ["hangs", "hangs_later", "none"]
    done = hpo.run(witnessed_sweep(tmp_path, {"fault": faults, "lr": 1e-3}, budget=budget, search=search), tmp_path)
    endings = [(trial.params["fault"], trial.state, len(trial.history)) for trial in done.trials]
    assert endings == [("hangs", "failed", 0), ("hangs_later", "stopped", 1), ("none", "completed", 3)]
    assert done.best.test_accuracy is not None
    assert "trial 1 was stopped, and keeps its score. It made no progress for 10s while" in capfd.readouterr().err


@pytest.mark.usefixtures("trusted_import")
def test_a_running_sweep_takes_orders_and_edits_while_its_other_trial_goes_on(tmp_path):
    endless = {"epochs": 100_000, "epoch_seconds": 0.1}
    sweep = function_sweep(
        tmp_path, "without_checkpoints", endless, budget={"trials": 2}, search={"early_stopping": "none"}
    )
    file, folder = write_sweep(tmp_path / "own.yaml", sweep), tmp_path / "own"

    def has_begun(number):
        return (tmp_path / "journal.jsonl").exists() and len(journal(tmp_path).get(number, ())) > 2

    def steer():
        try:
            wait_for(lambda: has_begun(0) and has_begun(1))
            with pytest.warns(UserWarning, match="epochs=3 is outside"):
                assert hpo.add(folder, {"lr": 0.01, "epochs": 3}) == 2
            hpo.stop(folder, trial=1)
            write_sweep(file, sweep | {"budget": {"trials": 3}})
            wait_for(lambda: has_begun(3))
            assert 'id="written"' in (folder / "report.html").read_text()
        finally:
            hpo.stop(folder)

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        steering = pool.submit(steer)
        hpo.run(file, tmp_path)
    steering.result()
    assert [trial.state for trial in hpo.open_sweep(folder).trials] == ["paused", "stopped", "completed", "paused"]
    epochs = list(filter(None, journal(tmp_path)[0]))  # As the sweep stops, it may get to note its end, as 0.
    assert epochs == list(range(1, len(epochs) + 1))
    assert 'id="written"' not in (folder / "report.html").read_text()


@pytest.mark.usefixtures("trusted_import")
def test_a_function_gets_several_gpus_and_one_that_closes_its_output_does_not_break_the_next(tmp_path):
    sweep = function_sweep(tmp_path, "closing_its_output", budget={"trials": 4}, resources={"gpus_per_trial": 2})
    with pytest.raises(InputError, match="asks for 3 GPUs, and no machine has more than 2"):
        hpo.run(sweep | {"resources": {"gpus_per_trial": 3}}, tmp_path)
    trials = hpo.run(sweep, tmp_path).trials
    assert {trial.state for trial in trials} == {"completed", "stopped"}
    assert {tuple(sorted(trial.history[0]["gpus"].split(","))) for trial in trials} == {("0", "1")}
