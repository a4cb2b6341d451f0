"""Runs a script under plain Python, which is the reference, and under `hpo run`."""

import os
import subprocess
import sys
from textwrap import dedent

KILL = """
import os as _os, time as _time

_os.environ.setdefault("DRIVER", str(_os.getpid()))


def maybe_die(moment):
    '''Kills the script's process at the moment that KILL_AT names, once the ledger has had time to hear of it.'''
    with open(_os.environ["JOURNAL"], "a") as file:
        print(moment, file=file)
    if _os.environ.get("KILL_AT") == str(moment):
        _time.sleep(1)
        _os.kill(int(_os.environ["DRIVER"]), 9)
        _time.sleep(60)
"""
_WITHOUT_MLFLOW = "import hpo.script.script as s, hpo.cli; s.publish = lambda *_: None; hpo.cli.main()"
"""The mirror and the report take seconds, and most tests look at neither."""
_ON_A_PRIVATE_RAY = """
import pathlib, runpy, tempfile
from hpo.engine.cluster import private_ray
with tempfile.TemporaryDirectory(dir="/tmp") as scratch, private_ray(pathlib.Path(scratch)):
    runpy.run_path("train.py", run_name="__main__")
"""


def results(output):
    return [line.removeprefix("RESULT ") for line in output.splitlines() if line.startswith("RESULT ")]


class ScriptAt:
    """`train.py` in a folder of its own. Its sweeps go into `runs` there."""

    def __init__(self, folder, text):
        self.folder, self.sweep = folder, folder / "runs/train"
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(KILL + dedent(text))

    def start(self, *arguments, kill_at="", publishes=False, **variables):
        launch = ["-m", "hpo"] if publishes else ["-c", _WITHOUT_MLFLOW]
        return self._start([*launch, "run", "train.py", "--output", "runs", *arguments], KILL_AT=kill_at, **variables)

    def run(self, *arguments, code=0, **options):
        return self._finish(self.start(*arguments, **options), code)

    def kill_at(self, moment, *arguments):
        return self.run(*arguments, kill_at=str(moment), code=-9)

    def run_alone(self, *, uses_ray=False):
        return self._finish(self._start(["-c", _ON_A_PRIVATE_RAY] if uses_ray else ["train.py"]), 0)

    def moments(self):
        return (self.folder / "journal").read_text().splitlines()

    def _start(self, arguments, **variables):
        """Ray's processes outlive a killed script for a while, and would hold a pipe open."""
        own = {"JOURNAL": str(self.folder / "journal"), "HOME": str(self.folder), "RAY_USAGE_STATS_ENABLED": "0"}
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            env = {**os.environ, **own, **variables}
            return subprocess.Popen([sys.executable, *arguments], cwd=self.folder, env=env, stdout=out, stderr=err)

    def _finish(self, process, code):
        process.wait(600)
        out, err = ((self.folder / name).read_text() for name in ("out", "err"))
        assert process.returncode == code, f"{out}\n{err}"
        return subprocess.CompletedProcess(process.args, code, out, err)
