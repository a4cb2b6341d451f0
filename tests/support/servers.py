"""Real servers on loopback addresses, each with ports and folders of its own."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.processes import lacking, program, wait_for

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
"""With this interpreter's `python`, `ray` and `mlflow` first."""


def mlflow_2(cache):
    """The `mlflow` command of release 2.22. It is installed once, in an environment of its own in pytest's cache."""
    home, uv = cache.mkdir("mlflow-2"), shutil.which("uv", path=PATH) or lacking("uv")
    if not (done := home / "installed").exists():
        env = {name: value for name, value in os.environ.items() if name != "UV_CONSTRAINT"}
        subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, home], check=True)
        packages = ["mlflow==2.22.*", "sqlalchemy<2.1"]  # It allows 2.1, but cannot start with it.
        if subprocess.run([uv, "pip", "install", "--quiet", "--python", home, *packages], env=env).returncode:
            lacking("the package index, to install MLflow 2.22")
        done.touch()
    return home / "bin/mlflow"


class Server:
    """A process and all that it starts."""

    def __init__(self, command, log, env=None, **options):
        self.log = log
        with log.open("ab") as file:
            env = {**os.environ, "PATH": PATH, **(env or {})}
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "cwd": log.parent, **options}
            self.process = subprocess.Popen([*map(str, command)], env=env, start_new_session=True, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def wait_until(self, condition):
        def ready():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        return wait_for(ready, pause=1)

    def kill(self):
        """As a power cut would."""
        if self.process.poll() is None:
            leader = psutil.Process(self.process.pid)
            for member in [leader, *leader.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            self.process.wait()


def status_of(url, headers=None):
    """The HTTP status, or None if nothing answers."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers or {}), timeout=30) as response:
            return response.status
    except OSError as error:
        return getattr(error, "code", None)


@contextmanager
def short_folder():
    """Short enough for the sockets that Ray and PostgreSQL put in it."""
    folder = Path(tempfile.mkdtemp(prefix="hpo", dir="/tmp"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def own_network():
    """Moves this thread, and all that it starts, into a network with nothing but loopback addresses.

    The nodes of a Ray cluster look for a route to the internet, and listen on every address.
    """
    libc, new_network = ctypes.CDLL(None), 0x40000000
    if sys.platform != "linux":
        lacking("Linux")
    with Path("/proc/thread-self/ns/net").open() as usual:
        if libc.unshare(new_network):
            lacking("root, to make a network namespace")
        try:
            subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(usual.fileno(), new_network) == 0
