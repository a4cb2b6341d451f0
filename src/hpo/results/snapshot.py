"""A sweep's ledger at one moment, with its trials ranked. The terminal, the report and `Sweep` all read this."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpo.core.auto_epochs import solved_accuracy
from hpo.core.formatting import duration, show_epochs
from hpo.core.intervals import describe_test
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.results.budget import BudgetUse
from hpo.results.warnings import score_warnings
from hpo.storage.folder import is_held
from hpo.storage.ledger import Ledger
from hpo.storage.records import OrderKind, SweepState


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
        self.waiting_orders = [order for order in ledger.orders().values() if not order.done]
        for order in self.waiting_orders:  # These are as good as done.
            if (
                order.kind is OrderKind.STOP_TRIAL
                and order.trial is not None
                and self.trials[order.trial].state in RESUMABLE
            ):
                self.trials[order.trial] = replace(self.trials[order.trial], state=TrialState.STOPPED)
        if is_running and self.record.clock_origin:  # The ledger has a run's time only once that has trained.
            self.record = replace(self.record, seconds=max(self.record.seconds, time.time() - self.record.clock_origin))
        self.budget = BudgetUse.of(self.record, self.trials)
        self.ranking = self.record.rank(self.trials)

    def warnings_of(self, number: int | None = None) -> list[str]:
        """Reasons to doubt the scores of a trial, by default the leader."""
        return score_warnings(self.record, self.ranking.leader if number is None else self.trials[number])

    def describe_training(self, number: int) -> dict[str, Any]:
        """The data and the scores of an image trial, as plain JSON for its model card."""
        trial, task, metric = self.trials[number], self.record.task, self.record.metric
        kept, test = metric.best_checkpoint(trial.history), trial.test
        is_validated = kept is not None and not kept.unvalidated
        return {
            "sweep": self.record.settings.name,
            "trial": number,
            "data": task.description,
            "test_was_cut": task.details.get("test_was_cut"),
            "licence": task.details.get("licences", {}).get(trial.config["model"]) if _is_pretrained(trial) else None,
            "validation": {"metric": metric.name, "value": kept.metrics[metric.name]}
            if kept and is_validated
            else None,
            "test": test and describe_test(test),
        }

    def reason_for_ending_early(self) -> str | None:
        """Why a finished sweep did not use all of its time, if that was because its winner leaves nothing to gain."""
        if self.state is not SweepState.FINISHED or not self.ranking.winner or not self.record.settings.budget.time:
            return None
        accuracy = solved_accuracy(self.ranking.winner)
        if accuracy is None or not self.ranking.winner.has_auto_epochs:
            return None
        return f"the winner is right on {accuracy:.1%} of the images in cross-validation, so the search has stopped"

    def case_for_more_time(self) -> str | None:
        """Why a larger time budget would have helped, if a finished sweep gives grounds to think so."""
        winner = self.ranking.winner
        if winner is None or self.state is not SweepState.FINISHED or not self.record.unfinished_can_win:
            return None
        if self.reason_for_ending_early():
            return None
        metric, target = self.record.metric, self.record.settings.budget.target
        if winner.state is not TrialState.PAUSED or (target and metric.reaches(winner, target)):
            return None
        if not winner.has_auto_epochs:
            rest = (winner.epochs / winner.epochs_done - 1) * winner.training_seconds
            needs = f", and needs about {duration(rest)} more" if rest < math.inf else ""
            return f"the winner has trained {show_epochs(winner.epochs_done, winner.epochs)} epochs{needs}"
        best = metric.best_result(winner.history)
        return "the winner was still improving" if best and best.epoch >= 2 / 3 * winner.epochs_done else None


def _is_pretrained(trial: Trial) -> bool:
    return bool(trial.config.get("pretrained") or trial.config.get("weights"))
