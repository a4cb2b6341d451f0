"""The live display of `run`: the phase of its start, and then the leaderboard and each running trial."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from hpo.core.formatting import duration
from hpo.core.job import Heartbeat
from hpo.core.trial import Trial, TrialState
from hpo.display.tables import console, leaderboard
from hpo.search.schedulers.eta import seconds_left
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord
from hpo.sweep.reporter import ProgressReporter, describe_heartbeat

_REDRAW_SECONDS = 0.5
_ROWS = 12
_BAR_WIDTH = 24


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
        self._spinner = Spinner("dots")
        self._phase, self._phase_began = "", 0.0
        self._trials: RenderableType = ""
        self._drawn_at = 0.0
        # A thread redraws it, so the spinner turns while the driver waits for an import or for Ray.
        self.live = Live(
            console=self._console,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def _show_warning(self, line: str) -> None:
        self._console.print(line, style="yellow", soft_wrap=True)

    def phase(self, name: str) -> None:
        self._phase, self._phase_began = name, time.monotonic()
        self.live.start()

    def track(self, items: Iterable[Any], total: int, title: str) -> Iterator[Any]:
        earlier = self._phase
        self.phase(title)
        for done, item in enumerate(items):
            self._phase = f"{title}: {done:,} of {total:,}"
            yield item
        self._phase = earlier

    def job_ended(self, trial: Trial, sweep: SweepRecord) -> None:
        """Prints nothing, since the leaderboard shows the trial's new state."""

    def show(self, ledger: Ledger, heartbeats: Mapping[int, Heartbeat], seconds: float, workers: int) -> None:
        if time.monotonic() - self._drawn_at < _REDRAW_SECONDS or (self._phase and not heartbeats):
            return
        self._drawn_at = time.monotonic()
        view = progress_view(ledger, heartbeats, seconds, workers, self._console.width, self._console.height)
        self._trials, self._phase = view, ""

    def _render(self) -> RenderableType:
        if not self._phase:
            return self._trials
        self._spinner.update(text=Text(f"{self._phase} ({duration(time.monotonic() - self._phase_began)})"))
        return self._spinner


def progress_view(
    ledger: Ledger, heartbeats: Mapping[int, Heartbeat], seconds: float, workers: int, width: int, height: int
) -> RenderableType:
    """The leaderboard, a line for each running trial, and how much of the sweep is done."""
    sweep, ranking = ledger.sweep, ledger.sweep.rank(ledger.trials)
    left = seconds_left(sweep.settings, ledger.trials, seconds, workers)
    limit = sweep.settings.trial_limit
    started = sum(trial.uses_budget for trial in ledger.trials)
    heading = Table.grid(padding=(0, 2))
    heading.add_row(
        ProgressBar(
            total=seconds + left if left is not None else 1,
            completed=0 if left is None else seconds,
            width=_BAR_WIDTH,
        ),
        f"trial {started}{f' of {limit}' if limit else ''}, {duration(seconds)} gone"
        + ("" if left is None else f", about {duration(left)} left"),
    )
    rows = max(2, min(_ROWS, (height - 7) * 2 // 3))
    running = [trial for trial in ledger.trials if trial.state is TrialState.RUNNING][: rows // 2]
    shown = [trial for trial in ranking.leaderboard if trial.state is not TrialState.RUNNING][: rows - len(running)]
    shown = sorted([*shown, *running], key=lambda t: (not t.in_space, sweep.metric.trial_loss(t)))
    active = {trial.number for trial in running} | set(heartbeats)
    jobs = _jobs([ledger.trials[number] for number in sorted(active)][: rows // 2], heartbeats)
    board = leaderboard(ranking, shown, sweep.varied, width)
    return Group("", board, "", jobs, heading)


def _jobs(trials: list[Trial], heartbeats: Mapping[int, Heartbeat]) -> Table:
    """A line for each running trial, with a bar for its progress within the epoch."""
    lines = Table.grid(padding=(0, 2))
    lines.add_column()
    lines.add_column(no_wrap=True)
    for trial in trials:
        heartbeat = heartbeats.get(trial.number)
        within_epoch = (heartbeat.epoch or 0) % 1 if heartbeat else 0
        doing = describe_heartbeat(heartbeat, trial) if heartbeat else "waiting for a worker"
        lines.add_row(ProgressBar(total=1, completed=within_epoch, width=_BAR_WIDTH), f"trial {trial.number} {doing}")
    return lines
