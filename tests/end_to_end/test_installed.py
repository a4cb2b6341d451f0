"""The main job from a wheel and from a git URL: outside the checkout, side by side, and with no network."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

from tests.support.processes import hpo, isolated, program

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet")
SHRUNK = ("--set", "budget.trials=1", "--set", "parameters.epochs=2", "--set", "resources.max_concurrent=1")
SWITCHES = ("RAY_", "MLFLOW_", "DO_NOT_TRACK", "HF_HUB_OFFLINE")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", home, ROOT], check=True)
    shutil.copy(ROOT / "search_spaces" / "vit.yaml", home)
    (home / "user").mkdir()
    # The product has to switch outside calls off by itself. Should it fail to, the namespace has no way out.
    env = {name: value for name, value in os.environ.items() if not name.startswith(SWITCHES)}
    offline = [*isolated("--net"), "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = [program("strace"), "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", home / "calls"]
    runs = {}
    for name, source, watcher in [("wheel", next(home.glob("*.whl")), traced), ("git", f"git+{ROOT.as_uri()}", [])]:
        subprocess.run([*PIP, "install", "--no-deps", "--target", home / name, source], check=True)
        command = [*offline, *watcher, home / name / "bin" / "hpo", "run", "vit.yaml", "--set", f"name={name}", *SHRUNK]
        own = {"PYTHONPATH": str(home / name), "HOME": str(home / "user"), "HPO_OUTPUT": "runs"}
        runs[name] = subprocess.Popen(
            command, cwd=home, env=env | own, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    said = {name: run.communicate() for name, run in runs.items()}
    assert [run.returncode for run in runs.values()] == [0, 0], said
    status = {name: json.loads(hpo("status", home / "runs" / name, "--json").stdout) for name in runs}
    return SimpleNamespace(home=home, said=said, status=status)


@pytest.mark.parametrize("name", ["wheel", "git"])
def test_it_learns_and_ends_with_the_winner_and_the_next_command(seen, name):
    (result, progress), status = seen.said[name], seen.status[name]
    assert status["state"] == "finished" and status["best"]["test_accuracy"] > 0.75
    assert f"Winner      trial {status['best']['number']}" in result
    assert f"hpo export runs/{name} model/" in result
    assert "on the CPUs" in progress or "GPU with" in progress
    assert all(line.startswith(("Sweep", "Data", "Trials", "[")) for line in progress.splitlines()), progress


def test_trial_zero_tries_the_start_values(seen):
    assert seen.status["wheel"]["trials"][0]["params"].items() >= {"patch_size": 7, "conv_stem": True}.items()


def test_both_sweeps_are_whole_in_one_mlflow_store(seen):
    (uri,) = {status["tracking_uri"] for status in seen.status.values()}
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("hpo").experiment_id])
    children = {run.info.run_id for run in runs if "mlflow.parentRunId" in run.data.tags}
    assert children == {trial["mlflow_run_id"] for status in seen.status.values() for trial in status["trials"]}
    assert len(runs) == 4


def test_it_listens_and_calls_on_loopback_only(seen):
    calls = (seen.home / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert "bind(" in calls and addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


def test_it_leaves_nothing_of_rays_in_the_users_home(seen):
    assert [path.name for path in (seen.home / "user").iterdir() if "ray" in path.name] == []
