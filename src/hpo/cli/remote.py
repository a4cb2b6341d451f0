"""The terminal's side of `submit` and `status --address`."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hpo.config.secrets import redact

if TYPE_CHECKING:
    from hpo.results.sweep import Sweep

SUBMITTED_TO = "HPO_SUBMITTED_TO"
"""The environment variable that tells a submitted `run` the flags with which its user reaches the cluster."""


def submit_and_follow(file: Path, address: str, output: Path | None, overrides: Sequence[str], *, wait: bool) -> int:
    from hpo.workflows.submit import submit

    place = ["--address", redact(address), *(["--output", str(output)] if output else [])]
    sent = submit(file, address, output, overrides, {SUBMITTED_TO: shlex.join(place)})
    commands = (
        f"  {shlex.join(['hpo', 'status', sent.name, *place])}\n"
        f"  {shlex.join(['ray', 'job', 'stop', *place[:2], sent.job])}"
    )
    news = f"Submitted '{sent.name}'" if sent.is_new else f"'{sent.name}' is already running"
    print(f"{news} as the job {sent.job}. To look at it, or to stop it:\n{commands}", file=sys.stderr, flush=True)
    if not wait:
        print(sent.job)
        return 0
    try:
        return sent.server.follow(sent.job, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        print(f"\nThe sweep goes on. To look at it, or to stop it:\n{commands}", file=sys.stderr)
        return 130


def print_submitted_summary(sweep: "Sweep") -> None:
    """The folder is on the head, so the next commands are those that work from afar."""
    from hpo.display.tables import print_sweep

    print_sweep(sweep, rows=5)
    print(f"\nNext:\n  hpo status {shlex.quote(sweep.name)} {os.environ[SUBMITTED_TO]}  # list the trials")
    if sweep.best and sweep.best.checkpoint and (uri := server_uri(sweep)):
        print(f"  hpo export {uri} model/  # fetch the winner from MLflow")


def server_uri(sweep: "Sweep") -> str | None:
    """The MLflow URI of the sweep's run, or None unless the sweep is on a tracking server."""
    record = sweep.snapshot.record
    return f"runs:/{record.mlflow_run_id}" if record.settings.tracking.uri and record.mlflow_run_id else None


def print_remote_status(folder: str | None, address: str, output: Path | None, form: str) -> int:
    from hpo.engine.job_server import JobServer

    arguments = ["status", *([] if form == "table" else [f"--{form}"]), *([] if folder is None else ["--", folder])]
    code, text = JobServer(address, output).ask(arguments)
    for line in text.splitlines(keepends=True):  # A job's log has both streams in one.
        print(line, end="", file=sys.stderr if code or line.startswith("warning: ") else sys.stdout)
    return code
