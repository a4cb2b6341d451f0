"""When failures halt a sweep, and what the user is told about them."""

from collections import Counter
from collections.abc import Hashable

from hpo.core.errors import NoResultError
from hpo.core.formatting import abridged, duration
from hpo.core.job import JobResult, JobStatus
from hpo.core.tracebacks import cause_of
from hpo.core.trial import BROKEN, MICRO_BATCH_SIZE, Trial, TrialState
from hpo.storage.ledger import Ledger
from hpo.sweep.clock import Clock
from hpo.sweep.reporter import ProgressReporter

WORKER_RETRIES = 3
"""How often a job is retried when its worker dies of no known cause, without saving a new checkpoint."""
_FAILURES_IN_A_ROW_AT_FIRST = 3
_FAILURES_IN_A_ROW = 8
_AGAIN = "Fix the cause and run the same command again; these failures will not count against the budget."


class FailurePolicy:
    def __init__(self, reporter: ProgressReporter, retried: int) -> None:
        """`retried` is the number of trials whose failure halted the last run, and that are now tried again."""
        self._reporter, self._retried = reporter, retried
        self._first_trial_with: dict[str, int] = {}
        self._deaths: Counter[Hashable] = Counter()
        self._warnings: set[str] = set()

    def may_retry(self, progress: Hashable, death: JobResult) -> bool:
        """`progress` tells the trial and its last save. A new worker takes seconds, so a repeated cause gets few."""
        retries = WORKER_RETRIES if death.status is JobStatus.WORKER_DIED else 1
        if cause_of(str(death.error)) in self._first_trial_with:
            retries = 0 if death.status is JobStatus.CRASHED else 1
        self._deaths[progress] += 1
        return self._deaths[progress] <= retries

    def announce_micro_batches(self, trial: Trial, since: int) -> None:
        """Warns if the results after the first `since` show that the trial's batches had to be split further."""
        sizes = [None, *(result.metrics.get(MICRO_BATCH_SIZE) for result in trial.history)]
        if sizes[-1] not in (None, *sizes[: since + 1]):
            self._reporter.warn(
                f"trial {trial.number} ran out of memory, and went on in micro-batches of {sizes[-1]}. "
                "BatchNorm, if it has any, takes its statistics from so many images."
            )

    def announce_warning(self, warning: str | None) -> None:
        """Shows each distinct warning of a job once."""
        if warning is not None and warning not in self._warnings:
            self._warnings.add(warning)
            self._reporter.warn(warning)

    def announce(self, trial: Trial) -> None:
        """Shows each distinct error once."""
        assert trial.error is not None
        if trial.state is TrialState.DIVERGED:
            self._reporter.note(f"trial {trial.number} diverged: {trial.error}")
            return
        what = "ran out of memory" if trial.state is TrialState.OUT_OF_MEMORY else "failed"
        first = self._first_trial_with.setdefault(cause_of(trial.error), trial.number)
        detail = f":\n{abridged(trial.error.rstrip())}" if first == trial.number else f", as trial {first} did."
        self._reporter.warn(f"trial {trial.number} {what}{detail}")

    def should_halt(self, ledger: Ledger) -> bool:
        if not (failing := ledger.sweep.failing):
            return False
        limit = _FAILURES_IN_A_ROW if any(trial.history for trial in ledger.trials) else _FAILURES_IN_A_ROW_AT_FIRST
        # Each run gets further than the last, in case it was only those few trials that cannot work.
        return len(failing) >= limit + self._retried

    def final_error(self, ledger: Ledger, clock: Clock) -> NoResultError | None:
        """The error with which a sweep that has no more jobs ends, or None if it succeeded."""
        sweep, trials = ledger.sweep, ledger.trials
        ranking = sweep.rank(trials)
        if self.should_halt(ledger) or (sweep.failing and not ranking.winner):
            error = NoResultError(f"{len(sweep.failing)} trial(s) in a row failed with the error above. {_AGAIN}")
            error.add_note(abridged(str(trials[sweep.failing[-1]].error)))
            return error
        if ranking.winner:
            return None
        if ranking.leader and ranking.leader.suggestions:
            reason, advice = "No trial has returned a value that meets its constraints", "Raise the budget,"
        elif ranking.leader:
            reason, advice = ("The budget ended before any trial was trained in full", "Raise it, or lower `epochs`,")
        elif clock.seconds_left is not None and not any(trial.history or trial.state in BROKEN for trial in trials):
            uncharged = "" if clock.has_trained else " This run is not charged, and the next may start faster."
            return NoResultError(
                f"The time budget ended after {duration(clock.stopwatch())} of this run, before any trial had a result."
                f"{uncharged} Raise budget.time, or make trials cheaper, and run again."
            )
        elif trials and all(trial.state is TrialState.STOPPED for trial in trials):
            reason, advice = "Every trial was stopped before it had a result", "Raise the budget,"
        elif any(trial.in_space and trial.state in BROKEN for trial in trials):
            ranges = "a lower range for `lr`" if any("lr" in trial.config for trial in trials) else "other ranges"
            reason, advice = ("Every trial diverged or failed", f"Try {ranges}, raise budget.trials,")
        else:
            reason, advice = "No trial is inside the current space", "Raise the budget, or widen the space,"
        return NoResultError(f"{reason}, so there is no winner. {advice} and run again.")
