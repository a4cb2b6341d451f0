"""How a run tells its user what is going on."""

import sys
from collections.abc import Iterable
from typing import Any

from hpo.core.formatting import show_config, show_epochs, show_score
from hpo.core.trial import BROKEN, Trial
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord


class ProgressReporter:
    """Reports a run's progress as plain lines on standard error, as suits a log."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # Kept, since sys.stderr leads to Ray's log while Ray runs.

    def note(self, message: str) -> None:
        print(message, file=self._stream, flush=True)

    def warn(self, message: str) -> None:
        self.note(f"warning: {message}")

    def track(self, items: Iterable[Any], total: int, title: str) -> Iterable[Any]:
        for index, item in enumerate(items):
            if index % max(2000, total // 10) == 0:
                self.note(f"{title}: {index:,} of {total:,}" if index else f"{title}: {total:,} to do")
            yield item

    def job_ended(self, trial: Trial, sweep: SweepRecord) -> None:
        score = sweep.metric.score(trial)
        if trial.state not in BROKEN and score is not None:
            searched = {name: value for name, value in trial.params.items() if name in sweep.varied}
            what = show_config(searched) if trial.replica_of is None else f"trial {trial.replica_of} on a new seed"
            self.note(
                f"[{sweep.seconds:5.0f}s] trial {trial.number} {trial.state} at epoch "
                f"{show_epochs(trial.epochs_done, trial.epochs)}, {sweep.metric.name} {show_score(score)}  {what}"
            )

    def show(self, ledger: Ledger, seconds: float, workers: int) -> None:
        """Called several times a second while trials run."""
