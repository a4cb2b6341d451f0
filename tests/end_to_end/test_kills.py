"""One real sweep, killed at every kind of moment, and run again each time."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from experiments.chaos.audit import Audit
from hpo import load_model, open_sweep
from tests.support.processes import HPO, hpo, wait_for
from tests.support.sweeps import curves, run_here, witnessed_sweep, write_sweep

NAME = 'ViT\'s "test" nº 1'
TRIALS = 7


def sweep_for(home):
    parameters = {"ballast": 4_000_000, "augmentation": "crop_flip", "epochs": 6}
    return witnessed_sweep(home, parameters, name=NAME, budget={"trials": TRIALS}, resources={"max_concurrent": 1})


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Ordeal:
    def __init__(self, home):
        self.home, self.output, self.audit = home, home / "mes résultats 100%", Audit(home / "evidence.jsonl")
        self.file = write_sweep(home / "sweep.yaml", sweep_for(home))
        (temp := home / ("t" * (149 - len(str(home))))).mkdir()
        self.env = {"TMPDIR": str(temp), "PYTHONPATH": os.pathsep.join([str(Path.cwd()), os.getenv("PYTHONPATH", "")])}
        self.strays = []

    def start(self, more_epochs=None):
        """With `more_epochs`, returns in the middle of the epoch after those, where training then waits."""
        (self.home / "gate").unlink(missing_ok=True)
        if more_epochs is not None:
            lines = len(self.audit.entries()) + 2 * more_epochs + 1
            (self.home / "gate").write_text(str(lines))
        self.driver = psutil.Popen(
            [*HPO, "run", self.file, "--output", self.output.name],
            cwd=self.output.parent,
            env=os.environ | self.env,
            start_new_session=True,
            stderr=subprocess.PIPE,
            text=True,
        )
        if more_epochs is not None:
            self.wait_for(lambda: len(self.audit.entries()) >= lines)

    def wait_for(self, condition, pause=0.1):
        wait_for(lambda: self.driver.poll() is not None or condition(), pause=pause)
        assert self.driver.poll() is None, self.driver.stderr.read()

    def wait_for_new(self, pattern, pause=0.02):
        before = set(self.output.glob(pattern))
        self.wait_for(lambda: set(self.output.glob(pattern)) - before, pause)

    def stop(self, kill, number):
        self.driver.suspend()
        family = self.driver.children(recursive=True)
        kill(self.driver.pid, number)
        with suppress(psutil.NoSuchProcess):
            self.driver.resume()
        code, survivors = self.driver.wait(240), [process for process in family if is_alive(process)]
        self.strays += survivors
        self.audit.note_stop(self.output / NAME)
        said = self.driver.stderr.read() if code == 130 else ""
        return SimpleNamespace(code=code, survivors=survivors, said=said)

    def signal_every_process(self, pid, number):
        """As systemd and SLURM do. Ray's workers and the MLflow mirror are not in the driver's process group."""
        for process in (self.driver, *self.driver.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def status(self):
        return json.loads(hpo("status", self.output / NAME, "--json").stdout)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    ordeal, seen = Ordeal(tmp_path_factory.mktemp("kills")), SimpleNamespace()
    try:
        ordeal.start()
        ordeal.wait_for_new("*/ray.log")
        ordeal.stop(os.killpg, signal.SIGKILL)

        ordeal.start(more_epochs=2)
        seen.holder, seen.running = ordeal.driver.pid, ordeal.status()
        seen.second = hpo("run", ordeal.file, "--output", ordeal.output, code=2)
        ordeal.stop(os.kill, signal.SIGKILL)
        seen.killed = ordeal.status()

        ordeal.start(more_epochs=2)
        seen.sigterm = ordeal.stop(ordeal.signal_every_process, signal.SIGTERM)

        ordeal.start()
        ordeal.wait_for_new("*/trials/*/.*.partial", pause=0.002)
        ordeal.stop(os.killpg, signal.SIGKILL)

        ordeal.start()
        ordeal.wait_for_new(".mlflow/artifacts/**/*.safetensors")  # The winner's model, if no trial's is new.
        ordeal.stop(os.killpg, signal.SIGKILL)

        (elsewhere := ordeal.home / "else where").mkdir()
        ordeal.output = ordeal.output.rename(elsewhere / "moved")
        ordeal.start()
        assert ordeal.driver.wait(240) == 0, ordeal.driver.stderr.read()
        seen.audit, seen.folder, seen.final = ordeal.audit, ordeal.output / NAME, ordeal.status()
        yield seen
    finally:
        for process in (*ordeal.strays, ordeal.driver):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_the_rerun_finishes_with_exactly_the_budgeted_trials(seen):
    assert (seen.final["state"], len(seen.final["trials"])) == ("finished", TRIALS)
    assert {trial["state"] for trial in seen.final["trials"]} == {"completed", "paused"}


def test_no_work_is_lost_repeated_or_duplicated(seen):
    assert seen.audit.faults(seen.folder) == {"lost": [], "repeated": [], "duplicated": []}


def test_the_leaderboard_equals_an_uninterrupted_runs_bit_for_bit(seen, tmp_path):
    calm, tried = run_here(sweep_for(tmp_path), tmp_path), open_sweep(seen.folder)
    assert curves(tried) == curves(calm)
    assert (tried.best.number, tried.best.test_accuracy) == (calm.best.number, calm.best.test_accuracy)


def test_a_signal_stops_it_in_mid_epoch_and_says_how_to_go_on(seen):
    """test_notebook.py sends Ctrl-C."""
    stop = seen.sigterm
    assert (stop.code, stop.survivors) == (130, [])
    assert "To continue, run the same command:\n  hpo run " in stop.said
    assert "Traceback" not in stop.said
    assert "warning" not in stop.said


def test_a_second_run_is_refused_and_told_who_holds_the_folder(seen):
    assert f"already being run by process {seen.holder} on " in seen.second.stderr


def test_status_tells_a_running_sweep_from_a_killed_one(seen):
    assert (seen.running["state"], seen.running["trials"][-1]["state"]) == ("running", "running")
    assert (seen.killed["state"], seen.killed["trials"][-1]["state"]) == ("interrupted", "paused")


def test_the_moved_folder_still_has_its_checkpoints(seen):
    checkpoint = Path(seen.final["best"]["checkpoint"])
    assert checkpoint.is_relative_to(seen.folder)
    assert load_model(checkpoint).classes == ["bag", "sandal", "trouser"]
    assert list(seen.folder.glob("trials/*/.*.partial")) == []
