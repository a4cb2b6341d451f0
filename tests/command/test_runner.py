"""Real programs, through the real runner."""

import json
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from hpo import open_sweep
from hpo.core.errors import InputError, NoResultError
from hpo.core.task import WorkerResources
from tests.support.processes import HPO, wait_for
from tests.support.servers import PATH
from tests.support.sweeps import Notes, run_here, write_sweep

FAMILY = """
import os, subprocess, sys, time
child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600 & echo $! >> $0", sys.argv[1]], start_new_session=True)
child.wait()
print(os.getpid(), file=open(sys.argv[1], "a"), flush=True)
print("loss=1")
time.sleep(600)
"""
"""A program with an orphaned grandchild that has a session of its own, and ignores SIGTERM."""


@pytest.fixture(autouse=True)
def _own_python(monkeypatch):
    monkeypatch.setenv("PATH", PATH)


def sweep_file(home, program, command="python train.py ${args}", parameters=None, **sections):
    (project := home / "project").mkdir(exist_ok=True)
    (project / "train.py").write_text(dedent(program))
    usual = {"command": command, "metric": {"name": "loss", "mode": "min"}, "budget": {"trials": 1}}
    return write_sweep(project / "own.yaml", usual | {"parameters": parameters or {"x": 1}} | sections)


def test_a_program_in_any_language_gets_curves_and_early_stopping_whatever_its_epochs(tmp_path):
    program = "for i in $(seq 1 30); do echo loss=$((1000 * $1 + 100 - i)); done"
    parameters = {"x": {"min": 1, "max": 99, "type": "int"}, "epochs": 3}
    file = sweep_file(tmp_path, "", ["sh", "-c", program, "sh", "${x}", "${epochs}"], parameters, budget={"trials": 10})
    sweep = run_here(file, tmp_path)
    assert sweep.best.value == 1000 * min(trial.params["x"] for trial in sweep.trials) + 70
    lengths = {(trial.state, len(trial.history)) for trial in sweep.trials}
    assert {("completed", 30), ("stopped", 2)} <= lengths <= {("completed", 30), *(("stopped", n) for n in (2, 5, 12))}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("${args}", ["--text=a; $(b) 'c'", "--on=True", "--off=False", "--net.sizes=[1,2]"]),
        ("${args_no_hyphens}", ["text=a; $(b) 'c'", "on=True", "off=False", "net.sizes=[1,2]"]),
        ("${args_no_boolean_flags} $${x}", ["--text=a; $(b) 'c'", "--on", "--net.sizes=[1,2]", "${x}"]),
        ("-t ${text} '${on} ${off}' n=${net.sizes}", ["-t", "a; $(b) 'c'", "True False", "n=[1,2]"]),
    ],
)
def test_values_arrive_as_they_are_and_no_shell_sees_them(tmp_path, words, expected):
    parameters = {"text": "a; $(b) 'c'", "on": True, "off": False, "net": {"sizes": {"value": [1, 2]}}}
    program = "import json, sys; json.dump(sys.argv[1:], open('got', 'w')); print('loss=1')"
    sweep = run_here(sweep_file(tmp_path, program, f"python train.py {words}", parameters), tmp_path)
    assert json.loads(Path(sweep.best.files, "work/got").read_text()) == expected


def test_a_trial_reads_the_projects_files_and_keeps_its_own_apart(tmp_path):
    program = "import sys; open('model', 'w').write(sys.argv[1]); print('loss:', open('../data').read())"
    (tmp_path / "data").write_text("7")
    sweep = run_here(sweep_file(tmp_path, program, parameters={"x": [1, 2]}, budget={"trials": 2}), tmp_path / "runs")
    for trial in sweep.trials:
        folder = sweep.folder / f"files/{trial.number:04d}"
        files = {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}
        assert files == {"log.txt": "loss: 7\n", "work": False, "work/model": f"--x={trial.params['x']}"}


def test_a_non_zero_exit_fails_the_trial_with_the_end_of_its_log(tmp_path):
    with pytest.raises(NoResultError):
        run_here(sweep_file(tmp_path, "print('loss=1'); 1 / 0"), tmp_path, notes=(notes := Notes()))
    assert "ended with exit code 1" in notes and "ZeroDivisionError" in notes


def test_a_program_that_never_prints_the_metric_ends_the_sweep_with_its_last_lines(tmp_path):
    with pytest.raises(InputError, match=r"(?s)never printed the metric 'loss'. It printed: Loss.*Loss: 3\nbye"):
        run_here(sweep_file(tmp_path, "print('Loss: 3'); print('bye')"), tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python train.py", "parameters.x: The command does not pass this on"),
        ("python train.py ${y}", r"\${y} is not a parameter"),
        ("python train.py ${args} | tee log", "No shell runs this, so `|`"),
        ("A=1 python train.py ${args}", "put `env` before A=1"),
        ("python trian.py ${args}", "There is no .*trian.py"),
        ("train.py ${args}", "Put its interpreter"),
        ("python train.py -a=${args}", "a word of its own"),
        ("python 'train.py", "No closing quotation"),
    ],
)
def test_a_command_that_cannot_work_is_refused_before_any_trial(tmp_path, command, message):
    with pytest.raises(InputError, match=message):
        run_here(sweep_file(tmp_path, "", command), tmp_path)


def test_an_edit_to_the_program_has_to_be_accepted(tmp_path):
    run_here(sweep_file(tmp_path, "print('loss=1')"), tmp_path)
    with pytest.raises(InputError, match=r"train\.py has changed"):
        run_here(sweep_file(tmp_path, "print('loss=2')"), tmp_path)


@pytest.mark.parametrize("ending", ["kill -9 of the driver", "hpo stop --trial"])
def test_the_program_and_all_its_descendants_end_with_their_trial(tmp_path, ending):
    file = sweep_file(tmp_path, FAMILY, f"python train.py {tmp_path}/pids ${{args}}")
    driver = subprocess.Popen([*HPO, "run", file, "--output", tmp_path], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: (tmp_path / "pids").exists() and len((tmp_path / "pids").read_text().split()) == 2)
        family = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        wait_for(lambda: open_sweep(tmp_path / "own").trials[0].history)
        if ending == "hpo stop --trial":
            subprocess.run([*HPO, "stop", tmp_path / "own", "--trial", "0"], check=True)
        else:
            driver.kill()
        wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in family), seconds=60)
    finally:
        driver.kill()


def test_torchrun_gets_a_process_for_each_gpu_and_a_port_of_its_own(tmp_path, monkeypatch):
    program = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        if dist.get_rank() == 0:
            print(f"loss={total.item()}")
        dist.destroy_process_group()
        """
    monkeypatch.setattr("tests.support.sweeps.WorkerResources", lambda scratch, **_: WorkerResources(1, 2, scratch))
    with socket.socket() as another_trials:
        with suppress(OSError):
            another_trials.bind(("127.0.0.1", 29500))  # torchrun's default
            another_trials.listen()
        sweep = run_here(sweep_file(tmp_path, program, "torchrun train.py ${args}"), tmp_path)
    assert sweep.best.value == 2
