"""A sweep's ledger at one moment, with its trials ranked. The terminal, the report and `Sweep` all read this."""

import math
from pathlib import Path

from hpo.core.formatting import duration, show_epochs
from hpo.core.trial import TrialState
from hpo.results.warnings import score_warnings
from hpo.storage.folder import is_held
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState


class Snapshot:
    def __init__(self, folder: Path) -> None:
        was_held, ledger = is_held(folder), Ledger(folder)
        self.record, self.checkpoints = ledger.sweep, ledger.checkpoints
        # A killed driver leaves "running" behind in the ledger.
        was_killed = self.record.state is SweepState.RUNNING and not (was_held or is_held(folder))
        self.state = SweepState.INTERRUPTED if was_killed else self.record.state
        is_running = self.state is SweepState.RUNNING
        self.trials = [
            t.paused_or_completed() if t.state is TrialState.RUNNING and not is_running else t for t in ledger.trials
        ]
        self.ranking = self.record.rank(self.trials)

    def warnings_of(self, number: int | None = None) -> list[str]:
        """Reasons to doubt the scores of a trial, by default the leader."""
        return score_warnings(self.record, self.ranking.leader if number is None else self.trials[number])

    def case_for_more_time(self) -> str | None:
        """Why a larger time budget would have helped, if a finished sweep gives grounds to think so."""
        winner = self.ranking.winner
        if winner is None or self.state is not SweepState.FINISHED or not self.record.unfinished_can_win:
            return None
        metric, target = self.record.metric, self.record.settings.budget.target
        if winner.state is not TrialState.PAUSED or (target and metric.trial_loss(winner) <= metric.loss(target)):
            return None
        if not winner.has_auto_epochs:
            rest = (winner.epochs / winner.epochs_done - 1) * winner.training_seconds
            needs = f", and needs about {duration(rest)} more" if rest < math.inf else ""
            return f"the winner has trained {show_epochs(winner.epochs_done, winner.epochs)} epochs{needs}"
        best = metric.best_result(winner.history)
        return "the winner was still improving" if best and best.epoch >= 2 / 3 * winner.epochs_done else None
