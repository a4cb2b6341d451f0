"""The main job from an installed package, outside the checkout and with no network."""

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


def installed(source, home):
    """Installs into `home`. Returns the command, and the environment in which it finds that copy of the package."""
    subprocess.run([*PIP, "install", "--no-deps", "--target", home / "site", source], check=True)
    shutil.copy(ROOT / "search_spaces" / "vit.yaml", home)
    (home / "user").mkdir()
    # The product has to switch outside calls off by itself. Should it fail to, the namespace has no way out.
    env = {name: value for name, value in os.environ.items() if not name.startswith(SWITCHES)}
    own = {"PYTHONPATH": str(home / "site"), "HOME": str(home / "user"), "HPO_OUTPUT": "runs"}
    return home / "site" / "bin" / "hpo", env | own


def offline(*command, home, env):
    namespace = [*isolated("--net"), "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    done = subprocess.run([*namespace, *command], cwd=home, env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", home, ROOT], check=True)
    command, env = installed(next(home.glob("*.whl")), home)
    traced = [program("strace"), "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", home / "calls"]
    run = offline(*traced, command, "run", "vit.yaml", *SHRUNK, home=home, env=env)
    return SimpleNamespace(home=home, run=run, status=json.loads(hpo("status", home / "runs/vit", "--json").stdout))


def test_from_a_wheel_it_learns_and_ends_with_the_winner_and_the_next_command(seen):
    result, progress, status = seen.run.stdout, seen.run.stderr, seen.status
    assert status["state"] == "finished" and status["best"]["test_accuracy"] > 0.75
    assert f"Winner      trial {status['best']['number']}" in result
    assert "hpo export runs/vit model/" in result
    assert "on the CPUs" in progress or "GPU with" in progress
    assert all(line.startswith(("Sweep", "Data", "Trials", "[")) for line in progress.splitlines()), progress


def test_from_a_git_url_it_has_its_bundled_images(tmp_path):
    command, env = installed(f"git+{ROOT.as_uri()}", tmp_path)
    env["HPO_CACHE"] = str(tmp_path / "cache")
    assert "1,500 test" in offline(command, "check", "vit.yaml", home=tmp_path, env=env).stdout


def test_trial_zero_tries_the_start_values(seen):
    assert seen.status["trials"][0]["params"].items() >= {"patch_size": 7, "conv_stem": True}.items()


def test_the_sweep_is_whole_in_mlflow(seen):
    client = MlflowClient(seen.status["tracking_uri"])
    runs = client.search_runs([client.get_experiment_by_name("hpo").experiment_id])
    children = {run.info.run_id for run in runs if "mlflow.parentRunId" in run.data.tags}
    assert children == {trial["mlflow_run_id"] for trial in seen.status["trials"]}
    assert len(runs) == 2


def test_it_listens_and_calls_on_loopback_only(seen):
    calls = (seen.home / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert "bind(" in calls and addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


def test_it_leaves_nothing_of_rays_in_the_users_home(seen):
    assert [path.name for path in (seen.home / "user").iterdir() if "ray" in path.name] == []
