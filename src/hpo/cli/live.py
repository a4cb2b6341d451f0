"""The live leaderboard of `run`."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress import track
from rich.progress_bar import ProgressBar
from rich.table import Table

from hpo.cli.tables import console, leaderboard
from hpo.core.formatting import duration
from hpo.core.trial import Trial, TrialState
from hpo.search.schedulers.eta import seconds_left
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord
from hpo.sweep.reporter import ProgressReporter

_REDRAW_SECONDS = 0.5
_ROWS = 12


@contextmanager
def progress_reporter() -> Iterator[ProgressReporter]:
    """Live on a terminal, and plain lines anywhere else."""
    if not (sys.stderr.isatty() and console(sys.stderr).is_interactive):
        yield ProgressReporter()
        return
    reporter = LiveReporter()
    try:
        yield reporter
    finally:
        reporter.live.stop()


class LiveReporter(ProgressReporter):
    def __init__(self) -> None:
        super().__init__()
        self._console = console(sys.stderr)
        self.live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._drawn_at = 0.0

    def note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(f"warning: {message}", style="yellow", soft_wrap=True)

    def track(self, items: Iterable[Any], total: int, title: str) -> Iterable[Any]:
        return track(items, title, total, console=self._console, transient=True)

    def job_ended(self, trial: Trial, sweep: SweepRecord) -> None:
        """Prints nothing, since the leaderboard shows the trial's new state."""

    def show(self, ledger: Ledger, seconds: float, workers: int) -> None:
        if time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        sweep, ranking = ledger.sweep, ledger.sweep.rank(ledger.trials)
        left = seconds_left(sweep.settings, ledger.trials, seconds, workers)
        limit = sweep.settings.trial_limit
        started = sum(trial.uses_budget for trial in ledger.trials)
        heading = Table.grid(padding=(0, 2))
        heading.add_row(
            ProgressBar(
                total=seconds + left if left is not None else 1, completed=0 if left is None else seconds, width=24
            ),
            f"trial {started}{f' of {limit}' if limit else ''}, {duration(seconds)} gone"
            + ("" if left is None else f", about {duration(left)} left"),
        )
        rows = max(2, min(_ROWS, self._console.height - 6))
        running = [trial for trial in ledger.trials if trial.state is TrialState.RUNNING][: rows // 2]
        shown = [trial for trial in ranking.leaderboard if trial.state is not TrialState.RUNNING][: rows - len(running)]
        shown = sorted([*shown, *running], key=lambda t: (not t.in_space, sweep.metric.trial_loss(t)))
        self.live.start()
        self.live.update(
            Group("", leaderboard(ranking, shown, sweep.varied, self._console.width), "", heading), refresh=True
        )
