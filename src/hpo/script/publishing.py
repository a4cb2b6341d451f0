"""Keeps the report and MLflow up to date with a script's sweep.

Both are done in other processes, since they would change the script's logging, its libraries and its random numbers.
"""

import subprocess
import sys
import time
from collections.abc import Callable

from hpo.core.errors import HpoError
from hpo.script.recorder import Recorder
from hpo.tracking.process import MirrorProcess

_REPORT_EVERY_SECONDS = 60


def publish(recorder: Recorder, tracking_uri: str | None, is_hurried: Callable[[], bool]) -> None:
    """Returns once the recorder is closed, and both have all of it."""
    warn = recorder.reporter.warn
    while not (recorder.has_metric.is_set() or recorder.is_closed.wait(1)):
        pass  # MLflow cannot take back the scores of another metric.
    mirror = MirrorProcess("hpo.sweep.mirror", recorder.folder, tracking_uri, warn)
    try:
        reported_at, revision = time.monotonic(), 0
        while not recorder.is_closed.wait(1):
            recorder.note_run_ids(mirror.take_run_ids())
            if time.monotonic() - reported_at >= _REPORT_EVERY_SECONDS and recorder.ledger.revision > revision:
                revision = recorder.ledger.revision
                _write_report(recorder)
                reported_at = time.monotonic()
        _write_report(recorder)
        mirror.close(hurry=is_hurried)
        recorder.note_run_ids(mirror.take_run_ids())
    except HpoError as error:
        warn(str(error))
        mirror.close(hurry=lambda: True)


def _write_report(recorder: Recorder) -> None:
    command = [sys.executable, "-P", "-m", "hpo", "report", str(recorder.folder)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        recorder.reporter.warn(f"The report was not written. `hpo report` tries again. {done.stderr.strip()}")
