"""The command line as a real process."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

HPO = (sys.executable, "-m", "hpo")


def hpo(*arguments, code=0, env=None, **options):
    """Runs a command to its end, and checks its exit code."""
    done = subprocess.run(
        [*HPO, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=600,
        **options,
    )
    assert done.returncode == code, f"{done.stdout}\n{done.stderr}"
    return done


def wait_for(condition, seconds=240, pause=0.05):
    """Returns the first true value of `condition()`. The limit only keeps a fault from hanging the tests."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def lacking(what):
    """Skips the test on a developer's machine. In CI, which installs everything, it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name) or lacking(name)


def isolated(*namespaces):
    """The start of a command that runs in namespaces of its own. Skips where the system grants none."""
    command = [program("unshare"), *["--map-root-user"] * (os.geteuid() != 0), *namespaces]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip(f"needs the right to `unshare {' '.join(namespaces)}`")
    return command
