"""Keeps the reports and MLflow up to date with a script's sweeps.

That is done in other processes, since it would change the script's logging, its libraries and its random numbers.
`python -m hpo.script.publishing FOLDER...` is the one for sweeps that have ended. It prints its warnings as JSON.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hpo.core.errors import HpoError
from hpo.results.sweep import Sweep
from hpo.script.recorder import Recorder
from hpo.storage.ledger import Ledger
from hpo.sweep.report_writer import write_sweep_report
from hpo.sweep.tasks import outputs_of
from hpo.tracking.client import QUIET, summary
from hpo.tracking.process import MirrorProcess

_REPORT_EVERY_SECONDS = 60


def publish(waiting: list[Recorder], tracking_uri: str | None, is_hurried: Callable[[], bool]) -> None:
    """Takes the first of the `waiting` sweeps, and returns once that has ended and is published.

    Those that have ended already go together, since loading MLflow takes longer than many a small search.
    """
    if not waiting:
        return
    while not (waiting[0].has_metric.is_set() or waiting[0].is_closed.wait(1)):
        pass  # MLflow cannot take back the scores of another metric.
    ended = []
    while waiting and waiting[0].is_closed.is_set():
        ended.append(waiting.pop(0))
    if not ended:
        _follow(waiting.pop(0), tracking_uri, is_hurried)
    elif not is_hurried():  # The next run catches up.
        variables = {**QUIET, "MLFLOW_TRACKING_URI": tracking_uri or ""}
        output = _run(ended[0], ["-m", __name__, *(str(recorder.folder) for recorder in ended)], variables)
        for warning in output.splitlines():
            ended[0].reporter.warn(json.loads(warning))


def _follow(recorder: Recorder, tracking_uri: str | None, is_hurried: Callable[[], bool]) -> None:
    mirror = MirrorProcess("hpo.sweep.mirror", recorder.folder, tracking_uri, recorder.reporter.warn)
    write_report = ["-m", "hpo", "report", str(recorder.folder)]
    try:
        reported_at, revision = time.monotonic(), 0
        while not recorder.is_closed.wait(1):
            recorder.note_run_ids(mirror.take_run_ids())
            if time.monotonic() - reported_at >= _REPORT_EVERY_SECONDS and recorder.ledger.revision > revision:
                revision = recorder.ledger.revision
                _run(recorder, write_report, {})
                reported_at = time.monotonic()
        _run(recorder, write_report, {})
        mirror.close(hurry=is_hurried)
        recorder.note_run_ids(mirror.take_run_ids())
    except HpoError as error:
        recorder.reporter.warn(str(error))
        mirror.close(hurry=lambda: True)


def _run(recorder: Recorder, arguments: list[str], variables: dict[str, str]) -> str:
    """Returns the standard output."""
    done = subprocess.run(
        [sys.executable, "-P", *arguments],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        recorder.reporter.warn(f"The report or MLflow is not up to date. The next `hpo run` tries again. {cause}")
    return done.stdout


def _publish_ended(folders: Sequence[Path], uri: str) -> Iterator[str]:
    """Yields the mirror's warnings."""
    for folder in folders:
        write_sweep_report(Sweep(folder))
    from hpo.tracking.mirror import Mirror

    messages: list[dict[str, Any]] = []
    for folder in folders:
        ledger = Ledger(folder)
        messages.clear()
        mirror = Mirror(ledger, outputs_of(ledger.sweep.task.kind), uri, lambda **message: messages.append(message))
        mirror.send_runs()
        mirror.send_artifacts()
        ledger.note_run_ids({message["trial"]: message["run_id"] for message in messages if "run_id" in message})
        yield from dict.fromkeys(message["warning"] for message in messages if "warning" in message)


if __name__ == "__main__":
    given_uri = os.environ.pop("MLFLOW_TRACKING_URI")
    to_driver = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a library prints is no warning of ours.
    try:
        for text in _publish_ended(list(map(Path, sys.argv[1:])), given_uri):
            os.write(to_driver, f"{json.dumps(text)}\n".encode())
    except Exception as error:
        sys.exit(summary(error, given_uri))
