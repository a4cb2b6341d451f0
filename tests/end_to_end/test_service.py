"""The services of docker-compose.yml, used from a laptop, while MLflow fails and Ray's nodes come and go.

One sweep goes through all of it. The workers cannot see the head's folder or the laptop's. It needs PostgreSQL,
iproute2 and root.
"""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest
import requests
from typer.testing import CliRunner

from experiments.chaos import witness
from experiments.chaos.audit import Audit
from hpo import open_sweep
from hpo.cli.commands import app
from hpo.core.errors import InputError
from hpo.engine.compat import reload_auth_token
from hpo.engine.job_server import JobServer
from hpo.host.environment import environment
from hpo.vision.finding import model_at
from hpo.workflows.submit import submit
from tests.support import functions
from tests.support.builders import NO_VIT
from tests.support.compose import DASHBOARD, HEAD, MLFLOW, SEVERAL_NODES, native_stack
from tests.support.processes import HPO, free_port, hpo, wait_for
from tests.support.scripts import results
from tests.support.servers import status_of
from tests.support.sweeps import function_sweep, run_here, small_folder, small_sweep, write_sweep
from tests.support.tracking import Mirrored, send

FIRST, SECOND = "127.0.0.3", "127.0.0.4"
RATES = {"min": 1e-3, "max": 1e-2, "start": 0.005}
NETS = """\
import os, pathlib, time

import beside


def build(image_size, channels, num_classes, lr, notes: str):
    network = beside.build(image_size, channels, num_classes, lr, f"{notes}/{os.getenv('MACHINE')}.jsonl")
    validations = []

    def wait_in_the_third_epoch(module, inputs):
        if not module.training:
            validations.append(int(module[2].num_batches_tracked))
        while module.training and len(set(validations)) >= 2 and pathlib.Path(notes, "gate").exists():
            time.sleep(0.2)

    if lr != 0.005:  # The first trial runs through.
        network.register_forward_pre_hook(wait_in_the_third_epoch)
    return network
"""
SCRIPT = """\
import optuna, place
from ray import tune


class Steps(tune.Trainable):
    def step(self):
        return {"loss": place.node()}


if __name__ == "__main__":
    study = optuna.create_study()
    study.optimize(lambda trial: place.node() * trial.suggest_int("one", 1, 1), n_trials=2)
    print("RESULT", [trial.value for trial in study.trials])
    analysis = tune.run(Steps, num_samples=2, stop={"training_iteration": 2})
    print("RESULT", [trial.last_result["loss"] for trial in analysis.trials])
"""


@pytest.fixture(scope="module")
def stack():
    with native_stack() as stack, environment(stack.secrets):
        reload_auth_token()
        stack.callback(reload_auth_token)
        (stack.folder / "laptop").mkdir()
        stack.start_postgres()
        stack.start_head()
        stack.wait_until_healthy("postgres")
        stack.wait_until_healthy("ray-head")
        yield stack


def begun(stack, node):
    return [entry for entry in Audit(stack.folder / f"{node}.jsonl").entries() if entry["event"] == "begun"]


@pytest.fixture(scope="module")
def seen(stack):
    laptop, head, gate = stack.folder / "laptop", stack.folder / "ray-head", stack.folder / "gate"
    seen, there = SimpleNamespace(folder=head / "sweeps" / "garments"), ("--address", DASHBOARD)
    (laptop / "nets.py").write_text(NETS)
    shutil.copy(witness.__file__, laptop / "beside.py")
    sweep = small_sweep(
        {**NO_VIT, "model": "nets.py:build", "notes": str(stack.folder), "epochs": 4, "lr": RATES},
        name="garments",
        data={"path": str(shutil.copytree(small_folder(), head / "images"))},
        budget={"trials": 6},
        search={"early_stopping": "none"},
        resources={"gpus_per_trial": 0.25},
        keep_checkpoints=2,
    )
    file = write_sweep(laptop / "sweep.yaml", sweep)

    def add_worker(ip, cpus):
        stack.start_worker(ip, cpus=cpus, hidden=[head, laptop])
        stack.wait_until_healthy(ip)

    def wait_until(condition):
        wait_for(lambda: following.poll() is not None or condition(), pause=0.5)
        assert following.poll() is None, (laptop / "log").read_text()

    def waiting_on(node):
        return sum(entry["epoch"] == 3 and entry["trial"] > 0 for entry in begun(stack, node))

    add_worker(FIRST, cpus=5)
    gate.touch()
    with (laptop / "log").open("w") as log:
        following = subprocess.Popen([*HPO, "submit", file.name, *there], cwd=laptop, stdout=log, stderr=log)
    stack.callback(following.kill)
    wait_until(lambda: waiting_on(FIRST) == 4)  # MLflow is down all this while.
    wait_until(lambda: "MLflow" in (laptop / "log").read_text())
    seen.running = json.loads(hpo("status", "garments", "--json", *there).stdout)
    seen.twice = submit(file, DASHBOARD, None, [], {})
    with pytest.raises(InputError) as seen.changed:
        submit(file, DASHBOARD, None, ["budget.trials=9"], {})

    stack.start("mlflow", "--workers=1")
    stack.wait_until_healthy("mlflow")
    wait_until(lambda: all(trial.mlflow_run_id for trial in open_sweep(seen.folder).trials))

    os.killpg(stack.servers["mlflow"].process.pid, signal.SIGSTOP)  # It takes requests, and answers none.
    add_worker(SECOND, cpus=1)
    wait_until(lambda: waiting_on(SECOND) == 1)
    stack.servers[FIRST].kill()
    gate.unlink()
    wait_until(lambda: open_sweep(seen.folder).state == "finished")
    os.killpg(stack.servers["mlflow"].process.pid, signal.SIGCONT)
    seen.code, seen.log = following.wait(240), (laptop / "log").read_text()
    seen.first = open_sweep(seen.folder)

    seen.again = hpo("submit", file, *there, "--set", "budget.trials=7").stdout
    seen.sweep = open_sweep(seen.folder)
    return seen


def test_a_submitted_sweep_brings_its_builder_and_ends_with_a_winner(seen):
    assert (seen.code, [trial.state for trial in seen.first.trials]) == (0, ["completed"] * 6)
    assert f"Winner      trial {seen.first.best.number}" in seen.log


def test_a_quarter_of_a_gpu_each_puts_four_trials_on_it(seen, stack):
    assert [trial["state"] for trial in seen.running["trials"]] == ["completed"] + ["running"] * 4
    assert {entry["gpu"] for entry in begun(stack, FIRST)} == {"0"}
    assert len({entry["pid"] for entry in begun(stack, FIRST) if entry["trial"] > 0}) == 4


def test_a_node_that_joins_is_used_and_one_that_dies_costs_only_its_epochs_in_progress(seen, stack):
    assert begun(stack, SECOND)[0]["trial"] == 5
    times = Counter((entry["trial"], entry["epoch"]) for node in (FIRST, SECOND) for entry in begun(stack, node))
    assert times == {(trial, epoch): 1 + (0 < trial < 5 and epoch == 3) for trial in range(7) for epoch in range(1, 5)}


def test_submitting_again_continues_the_sweep(seen):
    assert [trial.history for trial in seen.sweep.trials[:6]] == [trial.history for trial in seen.first.trials]
    assert (seen.sweep.state, len(seen.sweep.trials)) == ("finished", 7)


def test_submitting_a_running_sweep_joins_it_unless_it_differs(seen):
    assert not seen.twice.is_new
    assert f"as the job {seen.twice.job}." in seen.log
    assert seen.changed.match(f"running with other settings(.|\n)*ray job stop .* {seen.twice.job}")


def test_mlflow_that_is_down_and_then_silent_costs_one_warning_and_catches_up(seen, stack):
    assert len(re.findall("warning: MLflow", seen.log)) == 1
    (mirrored := Mirrored(seen.folder, MLFLOW)).assert_matches_ledger()
    assert mirrored.with_checkpoints() == sorted(trial.number for trial in seen.sweep.snapshot.ranking.best_to_keep(2))
    assert len(list((stack.folder / "mlflow/artifacts").rglob("checkpoint/model.safetensors"))) == 2


def test_the_laptop_loads_the_best_checkpoint_through_mlflow(seen, stack):
    (uri,) = re.findall(r"hpo export (runs:/\w+)", seen.again)
    page = f"{MLFLOW}/#/experiments/1/runs/{uri.removeprefix('runs:/')}"
    with model_at(page) as model:
        assert model.weights.read_bytes() == Path(seen.sweep.best.checkpoint).read_bytes()

    files = sorted(small_folder().glob("*/1?.png"))
    assert CliRunner().invoke(app, ["export", uri, str(stack.folder / "model")]).exit_code == 0
    predicted = json.loads(CliRunner().invoke(app, ["predict", uri, *map(str, files), "--json"]).stdout)
    assert sum(row["label"] == file.parent.name for row, file in zip(predicted, files, strict=True)) > 20
    assert (stack.folder / "model/model.safetensors").is_file()


def test_a_submitted_function_brings_its_imports_and_its_checkpoint_comes_back_through_mlflow(seen, stack):
    laptop = stack.folder / "laptop"
    shutil.copy(functions.__file__, laptop / "loops.py")
    (laptop / "train.py").write_text("from loops import resuming as train\n")
    sweep = function_sweep(stack.folder, "", train="train.py:train", budget={"trials": 3})
    said = hpo("submit", write_sweep(laptop / "own.yaml", sweep), "--address", DASHBOARD).stdout
    (uri,) = re.findall(r"hpo export (runs:/\w+)", said)
    assert CliRunner().invoke(app, ["export", uri, str(laptop / "best")]).exit_code == 0
    best = open_sweep(seen.folder.with_name("own")).best
    assert json.loads((laptop / "best/state.json").read_text()) == {"epoch": 9, "lr": best.params["lr"]}


def test_scripts_a_class_and_a_command_run_on_a_node_that_cannot_see_their_files(seen, stack):
    laptop, runs = stack.folder / "laptop", stack.folder / "ray-head/sweeps"
    (laptop / "place.py").write_text("import os\ndef node():\n    return int(os.environ['MACHINE'][-1])\n")
    (laptop / "both.py").write_text(SCRIPT)
    (laptop / "program.py").write_text("import place\nopen('made', 'w')\nprint(f'loss={place.node()}')\n")

    def run(*arguments):
        env = SEVERAL_NODES | {"HOME": str(stack.folder)}
        return hpo("run", *arguments, "--address", f"{HEAD}:6379", "--output", runs, cwd=laptop, env=env)

    assert results(run("both.py").stdout) == ["[4.0, 4.0]", "[4, 4]"]
    usual = {"metric": {"name": "loss", "mode": "min"}, "budget": {"trials": 2}, "parameters": {"epochs": [1, 2]}}
    for name, subject in {
        "class": {"train": "both.py:Steps"},
        "program": {"command": "python program.py ${args}"},
    }.items():
        run(write_sweep(laptop / f"{name}.yaml", usual | subject))
        assert [trial.value for trial in open_sweep(runs / name).trials] == [4, 4]
    assert sorted(path.name for path in (runs / "program/files/0001").rglob("*")) == ["log.txt", "made", "work"]


def test_requests_without_credentials_are_refused(seen, stack):
    experiment, jobs = f"{MLFLOW}/api/2.0/mlflow/experiments/get?experiment_id=0", f"{DASHBOARD}/api/jobs/"
    login = base64.b64encode(f"admin:{stack.secrets['MLFLOW_TRACKING_PASSWORD']}".encode()).decode()
    assert (status_of(experiment), status_of(experiment, {"Authorization": f"Basic {login}"})) == (401, 200)
    assert (status_of(jobs), status_of(jobs, {"Authorization": f"Bearer {stack.secrets['RAY_AUTH_TOKEN']}"})) == (
        401,
        200,
    )
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(host="127.0.0.1", user="mlflow")
    refused = hpo("status", "--address", DASHBOARD, env={"RAY_AUTH_TOKEN": "0" * 64}, code=2)
    assert "Set RAY_AUTH_TOKEN" in refused.stderr


def test_an_error_on_the_head_reaches_the_laptop_with_its_exit_code(stack):
    code, text = JobServer(DASHBOARD, None).ask(["status", "--", "$(echo none) 'such'"])
    assert code == 2
    assert "$(echo none) 'such'" in text


def test_a_server_that_is_not_rays_is_named_without_its_password(seen):
    for address in (MLFLOW, "http://me:hunter2@127.0.0.1:8266"):
        with pytest.raises(InputError, match="Check that this is the dashboard's address") as error:
            JobServer(address, None)
        assert "hunter2" not in str(error.value)


def test_images_too_large_to_ship_are_refused_up_front_with_the_node_that_lacks_them(seen, stack, tmp_path):
    sweep = small_sweep({"patch_size": 100}, data={"path": str(small_folder()), "image_size": 600})
    on_the_head = {"HPO_CACHE": str(stack.folder / "ray-head/cache"), **SEVERAL_NODES}
    file = write_sweep(tmp_path / "large.yaml", sweep)
    refused = hpo("run", file, "--address", f"{HEAD}:6379", "--output", tmp_path, env=on_the_head, code=2)
    assert f"The node {SECOND}" in refused.stderr
    assert open_sweep(tmp_path / "small").trials == []


def test_a_login_in_the_uri_is_kept_nowhere_and_a_finished_sweep_catches_up(seen, stack, tmp_path, monkeypatch):
    """Its user may write to the experiment, but not delete from it."""
    password = "p@ss:w/rd of 20% more"
    admin, api = ("admin", stack.secrets["MLFLOW_TRACKING_PASSWORD"]), f"{MLFLOW}/api"
    user = {"username": "editor"}
    requests.post(f"{api}/2.0/mlflow/users/create", json=user | {"password": password}, auth=admin).raise_for_status()
    grant = user | {"resource_type": "experiment", "resource_id": "1", "permission": "EDIT"}
    requests.post(f"{api}/3.0/mlflow/users/permissions/grant", json=grant, auth=admin).raise_for_status()
    for name in ("USERNAME", "PASSWORD"):
        monkeypatch.delenv(f"MLFLOW_TRACKING_{name}")
    login = f"editor:{requests.utils.quote(password, safe='')}"
    uri, dead = MLFLOW.replace("//", f"//{login}@"), f"http://{login}@127.0.0.1:{free_port()}"

    sweep = small_sweep(keep_checkpoints=4, tracking={"uri": uri})
    folder, file = run_here(sweep, tmp_path / "runs").folder, write_sweep(tmp_path / "sweep.yaml", sweep)
    down = hpo("run", file, "--output", folder.parent, "--set", f"tracking.uri={dead}")
    assert down.stderr.count("warning: MLflow") == 1
    assert send(folder, uri) == []
    up = hpo("run", file, "--output", folder.parent, "--set", "keep_checkpoints=1")
    assert up.stderr.count("warning: ") == up.stderr.count("MLflow refuses to delete checkpoints") == 1
    (mirrored := Mirrored(folder, uri)).assert_matches_ledger()

    files = [*folder.parent.rglob("*"), *(stack.folder / "mlflow").rglob("*")]
    kept = [file.read_bytes() for file in files if file.is_file()]
    kept += [text.encode() for text in (down.stdout, down.stderr, up.stdout, up.stderr, repr(mirrored.everything()))]
    assert not [text for text in kept if b"w/rd" in text or b"w%2Frd" in text]
