"""Serves the MLflow UI for an output folder."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpo.domain.environment import environment
from hpo.domain.errors import HpoError, InputError
from hpo.store.mlflow_home import mlflow_home
from hpo.tracking import embedded
from hpo.tracking.quiet import QUIET

HOST = "127.0.0.1"


@contextmanager
def serving(output: Path, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Yields once the server answers."""
    if _is_listening(port):
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    with environment(QUIET):
        uri = embedded.prepare(output)
    log = mlflow_home(output) / "ui.log"
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += [
        "--backend-store-uri",
        uri,
        "--default-artifact-root",
        embedded.artifact_root(output),
        "--no-serve-artifacts",
    ]
    with log.open("wb") as file:
        # Background jobs serve MLflow's LLM features, at the price of several more processes.
        settings = {**os.environ, **QUIET, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        server = subprocess.Popen(command, env=settings, stdout=file, stderr=file, start_new_session=True)
    try:
        while not _is_listening(port):
            if server.poll() is not None:
                raise HpoError(f"The MLflow server did not start. See {log}.")
            time.sleep(0.2)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
