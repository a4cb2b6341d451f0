"""Serves the MLflow UI for an output folder."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from hpo.core.errors import HpoError, InputError
from hpo.host.environment import environment
from hpo.storage.folder import LEDGER, mlflow_home, sweep_folders
from hpo.storage.ledger import Ledger
from hpo.tracking import embedded, views
from hpo.tracking.client import QUIET

HOST = "127.0.0.1"
_LINKS = 8


@contextmanager
def serving(output: Path, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Yields once the server answers."""
    if _is_listening(port):
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    with environment(QUIET):
        uri = embedded.prepare(output)
    log = mlflow_home(output) / "ui.log"
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", uri, "--default-artifact-root", embedded.artifact_root(output)]
    command += ["--no-serve-artifacts", "--app-name", "hpo"]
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


def links(output: Path, port: int) -> dict[str, str]:
    """Where to find each of the newest sweeps, by name, and all of them side by side."""

    experiments = _experiments_by_tag(port)

    def link(view: str) -> str | None:
        experiment = experiments.get(views.TAG_PREFIX + view)
        return experiment and f"http://{HOST}:{port}{views.route(experiment, view)}"

    found = {}
    for folder in sorted(sweep_folders(output), key=lambda folder: (folder / LEDGER).stat().st_mtime)[-_LINKS:]:
        with suppress(InputError):  # `hpo status` says what is wrong with it.
            sweep = Ledger(folder).sweep
            if uri := sweep.settings.tracking.uri:
                found[folder.name] = f"not here, but at {uri}"
            else:
                found[folder.name] = link(views.key_of(sweep)) or "not here: `hpo run` sends it, unless it was deleted"
    if everything := link(views.ALL_SWEEPS):
        found["all sweeps"] = everything
    return found


def _experiments_by_tag(port: int) -> dict[str, str]:
    """The newest experiment with each tag. Asking the server saves the seconds that importing MLflow takes."""
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/api/2.0/mlflow/experiments/search?max_results=1000&order_by=creation_time")
        experiments = json.load(connection.getresponse()).get("experiments", [])
    return {tag["key"]: each["experiment_id"] for each in experiments for tag in each.get("tags", [])}


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
