"""Shows a run's progress to a Python program: live in a notebook's cell, and as plain lines anywhere else."""

import io
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hpo.core.job import Heartbeat
from hpo.core.trial import Trial
from hpo.display.live import progress_view
from hpo.display.tables import console
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord
from hpo.sweep.reporter import ProgressReporter

_REDRAW_SECONDS, _WIDTH, _HEIGHT = 1.0, 110, 25


@contextmanager
def python_reporter() -> Iterator[ProgressReporter]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    reporter = NotebookReporter() if hasattr(shell, "kernel") else ProgressReporter()
    try:
        yield reporter
    finally:
        reporter.phase("")


class NotebookReporter(ProgressReporter):
    """Keeps one output of the cell up to date. That needs no widget, so it works in every kind of notebook."""

    def __init__(self) -> None:
        super().__init__()
        self._output = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)
        self._drawn_at = 0.0

    def phase(self, name: str) -> None:
        self._draw(name and f"{name}...")

    def track(self, items: Iterable[Any], total: int, title: str) -> Iterator[Any]:
        for done, item in enumerate(items):
            if self._is_due():
                self._draw(f"{title}: {done:,} of {total:,}")
            yield item

    def job_ended(self, trial: Trial, sweep: SweepRecord) -> None:
        """Prints nothing, since the leaderboard shows the trial's new state."""

    def show(self, ledger: Ledger, heartbeats: Mapping[int, Heartbeat], seconds: float, workers: int) -> None:
        if ledger.trials and self._is_due():
            out = console(text := io.StringIO())
            out.width = _WIDTH
            out.print(progress_view(ledger, heartbeats, seconds, workers, _WIDTH, _HEIGHT))
            self._draw(text.getvalue())

    def _is_due(self) -> bool:
        return time.monotonic() - self._drawn_at >= _REDRAW_SECONDS

    def _draw(self, text: str) -> None:
        self._output.update({"text/plain": text}, raw=True)
        self._drawn_at = time.monotonic()
