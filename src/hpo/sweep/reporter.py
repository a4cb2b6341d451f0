"""How a run tells its user what is going on."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hpo.core.formatting import printable, show_config, show_epochs, show_score
from hpo.core.job import Heartbeat
from hpo.core.trial import BROKEN, Trial
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord

_LONGEST_SILENCE_SECONDS = 30

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""The type of `ProgressReporter.track`."""


class ProgressReporter:
    """Reports a run's progress as plain lines on standard error, as suits a log."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # Kept, since sys.stderr leads to Ray's log while Ray runs.
        self._noted_at = time.monotonic()
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        print(printable(message, lines=True), file=self._stream, flush=True)
        self._noted_at = time.monotonic()

    def phase(self, name: str) -> None:
        """Names what the run does from now on, outside of training. An empty name ends that."""

    def warn(self, message: str) -> None:
        """Each warning is given once, however many steps of a command come to it."""
        if message not in self.warnings:
            self.warnings.append(message)
            self._show_warning(f"warning: {message}")

    def _show_warning(self, line: str) -> None:
        self.note(line)

    def track(self, items: Iterable[Any], total: int, title: str) -> Iterable[Any]:
        for index, item in enumerate(items):
            if index % max(2000, total // 10) == 0:
                self.note(f"{title}: {index:,} of {total:,}" if index else f"{title}: {total:,} to do")
            yield item

    def job_ended(self, trial: Trial, sweep: SweepRecord) -> None:
        score = sweep.metric.score(trial)
        if trial.state not in BROKEN and score is not None:
            searched = {name: value for name, value in trial.params.items() if name in sweep.varied}
            repeated_on = "a new seed" if trial.fold is None else f"fold {trial.fold + 1} of {trial.folds}"
            what = show_config(searched) if trial.replica_of is None else f"trial {trial.replica_of} on {repeated_on}"
            self.note(
                f"[{sweep.seconds:5.0f}s] trial {trial.number} {trial.state} at epoch "
                f"{show_epochs(trial.epochs_done, trial.epochs)}, {sweep.metric.name} {show_score(score)}  {what}"
            )

    def show(self, ledger: Ledger, heartbeats: Mapping[int, Heartbeat], seconds: float, workers: int) -> None:
        """Called several times a second while trials run. A log gets a line if it has had none for half a minute."""
        if time.monotonic() - self._noted_at >= _LONGEST_SILENCE_SECONDS:
            doing = [f"trial {n} {describe_heartbeat(each, ledger.trials[n])}" for n, each in heartbeats.items()]
            self.note(f"[{seconds:5.0f}s] {'; '.join(doing) or 'waiting for a worker to start'}")


def describe_heartbeat(heartbeat: Heartbeat, trial: Trial) -> str:
    """Such as `training, epoch 2.41/9, loss 0.612, 3,400 images/s`."""
    parts = [str(heartbeat.phase)]
    if heartbeat.epoch is not None:
        parts.append(f"epoch {show_epochs(heartbeat.epoch, trial.epochs)}")
    if heartbeat.loss is not None:
        parts.append(f"loss {heartbeat.loss:.3f}")
    if heartbeat.images_per_second is not None:
        parts.append(f"{heartbeat.images_per_second:,.0f} images/s")
    return ", ".join(parts)
