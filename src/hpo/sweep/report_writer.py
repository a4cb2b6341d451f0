"""Writes a sweep's report: when asked, when a run ends, and again and again while it goes on."""

import time
from pathlib import Path

from hpo.results.sweep import Sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.tasks import outputs_of

_SHORTEST_PAUSE_SECONDS = 5.0
_FRACTION_OF_TIME = 0.005
"""The most of the driver's time that keeping the report up to date may take."""


def write_sweep_report(sweep: Sweep, next_in_seconds: float = _SHORTEST_PAUSE_SECONDS) -> Path:
    from hpo.results.report.page import write_report

    return write_report(sweep, outputs_of(sweep.snapshot.record.task.kind), next_in_seconds)


class ReportWriter:
    def __init__(self, folder: Path, reporter: ProgressReporter) -> None:
        self._folder, self._reporter = folder, reporter
        self._pause, self._written_at = _SHORTEST_PAUSE_SECONDS, -_SHORTEST_PAUSE_SECONDS
        self._writes = 0
        self._has_failed = False

    def write_if_due(self) -> None:
        if time.monotonic() - self._written_at >= self._pause and not self._has_failed:
            began = time.monotonic()
            self.write()
            self._writes += 1
            if self._writes > 1:  # The first one imports what the final report needs in any case.
                self._pause = max(_SHORTEST_PAUSE_SECONDS, (time.monotonic() - began) / _FRACTION_OF_TIME)
            self._written_at = time.monotonic()

    def write(self) -> None:
        """No fault here may end the sweep, or turn its result into a failure."""
        try:
            write_sweep_report(Sweep(self._folder), self._pause)
        except Exception as error:
            if not self._has_failed:
                self._reporter.warn(f"The report was not written: {error!r}. `hpo report` tries again.")
            self._has_failed = True
