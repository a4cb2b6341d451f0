"""Real servers on loopback addresses, each with ports and folders of its own."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.processes import free_port, wait_for

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
"""With this interpreter's `python`, `ray` and `mlflow` first."""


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

        return wait_for(ready)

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


def ray_environment(home):
    """For a cluster with a token of its own that sends no statistics and looks up no cloud metadata."""
    home.mkdir(exist_ok=True)
    shutil.copy(ROOT / "docker" / "ray_bootstrap_config.yaml", home)
    return {
        "HOME": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "AUTOSCALER_METRIC_PORT": str(free_port()),
        "DASHBOARD_METRIC_PORT": str(free_port()),
    }


def ray_node_options(ip, folder):
    """What lets several nodes, and several clusters, share a machine."""
    ports = ["--min-worker-port=0", "--max-worker-port=0", f"--ray-client-server-port={free_port()}"]
    return [f"--node-ip-address={ip}", f"--temp-dir={folder}", *ports]
