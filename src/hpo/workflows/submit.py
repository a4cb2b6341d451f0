"""Sends a sweep to a cluster."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpo.config.secrets import redact
from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.engine.job_server import JobServer
from hpo.sweep.plan import read_sweep
from hpo.workflows.packaging import pack


@dataclass(frozen=True)
class Submission:
    server: JobServer
    job: str
    name: str
    is_new: bool
    """False if the same sweep was running already."""


def submit(
    file: Path, address: str, output: Path | None, overrides: Sequence[str], variables: Mapping[str, str]
) -> Submission:
    """The sweep's folder is OUTPUT/NAME on the head, so submitting it again continues it."""
    document, settings = read_sweep(file, overrides)
    for assignment in overrides:
        if redact(assignment) != assignment:
            raise InputError(
                f"--set {redact(assignment)}: A password in --set would show in Ray's list of jobs, and this URI's "
                "login or options may hold one. Write it in the sweep file or, for MLflow's login, set "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD on the head."
            )
    contents, sweep_file = pack(file, document, settings)
    server = JobServer(address, output)

    labels = {"hpo.sweep": str((output or Path()) / settings.name), "hpo.input": digest(contents, list(overrides))}
    for job, theirs in server.unfinished().items():
        if theirs.get("hpo.sweep") == labels["hpo.sweep"]:
            if theirs.get("hpo.input") != labels["hpo.input"]:
                raise InputError(
                    f"'{settings.name}' is running with other settings. Stop it first, or choose another name with "
                    f"--set name=NEW_NAME.\n  ray job stop --address {server.address} {job}"
                )
            return Submission(server, job, settings.name, is_new=False)

    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        arguments = ["run", "--address=auto", *(f"--set={each}" for each in overrides), "--", str(sweep_file)]
        job = server.start(arguments, files=Path(folder), variables=variables, labels=labels)
    return Submission(server, job, settings.name, is_new=True)
