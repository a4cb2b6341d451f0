"""Turns the search's decisions into jobs, and the jobs' endings into ledger entries. Knows no Ray."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpo.config.settings import Settings
from hpo.config.space import Space
from hpo.core.errors import NoResultError, StorageError
from hpo.core.hashing import derive_seed
from hpo.core.hyperparameter import Config
from hpo.core.job import Job, JobResult, JobStatus
from hpo.core.trial import Trial, TrialState
from hpo.models.card import ModelCard
from hpo.search.schedulers.scheduler import Continue, Decision, Evaluate, Scheduler, Start
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord, SweepState
from hpo.sweep.checkpoint_manager import CheckpointManager
from hpo.sweep.failures import FailurePolicy
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.resume import open_ledger

WORKER_RETRIES = 3
"""How often a job is retried when its worker dies without finishing an epoch."""
_CLOCK_SAVED_EVERY_SECONDS = 5
_STATES = {JobStatus.DIVERGED: TrialState.DIVERGED, JobStatus.OUT_OF_MEMORY: TrialState.OUT_OF_MEMORY}


class Controller:
    def __init__(
        self,
        ledger: Ledger,
        record: SweepRecord,
        settings: Settings,
        space: Space,
        *,
        card: Callable[[Config], ModelCard],
        reporter: ProgressReporter,
        stopwatch: Callable[[], float],
    ) -> None:
        """`stopwatch` gives the seconds since this run began."""
        self.ledger, self._settings, self._card, self._reporter = ledger, settings, card, reporter
        self._checkpoints = CheckpointManager(ledger, reporter.warn)
        self._space, retried = open_ledger(self._checkpoints, record, space, reporter)
        self._scheduler = Scheduler(settings, self._space, ledger.sweep.lessons)
        self._failures = FailurePolicy(reporter, retried)
        self._stopwatch, self._earlier_seconds = stopwatch, ledger.sweep.seconds
        self._jobs: dict[int, Job] = {}
        self._deaths: Counter[tuple[int, int]] = Counter()
        self._waiting_since: tuple[int, int] | None = None
        self._halt: str | None = None

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + self._stopwatch()

    def has_work(self) -> bool:
        """Whether Ray is needed at all. If so, the sweep is now running."""
        if self._decide(workers=1) is None:
            return False
        self._write(state=SweepState.RUNNING)
        return True

    def next_job(self, workers: int) -> Job | None:
        situation = (self.ledger.revision, len(self._jobs))
        if self._halt or self._failures.should_halt(self.ledger) or situation == self._waiting_since:
            return None
        decision = self._decide(workers)
        if decision is None or (isinstance(decision, Evaluate) and decision.trial in self._jobs):
            self._waiting_since = situation
            return None
        trial, until_epoch, deadline = self._trial_for(decision), None, None
        if not isinstance(decision, Evaluate):
            until_epoch = decision.until_epoch
            deadline = None if decision.seconds is None else time.time() + decision.seconds
            trial = replace(trial, state=TrialState.RUNNING, target_epoch=until_epoch)
        self._write(trial := replace(trial, attempt=trial.attempt + 1))
        card = self._card(self._space.complete(trial.config))
        metric, costs = self.ledger.sweep.metric.name, {name: getattr(trial, name) for name in self._scheduler.measured}
        job = Job(trial.number, trial.attempt, card, trial.seed, metric, trial.history, until_epoch, deadline, costs)
        self._jobs[trial.number] = job
        return job

    def poll(self) -> None:
        """Adopts the epochs that running trials have finished."""
        running = [trial for number in self._jobs if (trial := self.ledger.trials[number]).state is TrialState.RUNNING]
        advanced = [found for trial in running if (found := self._checkpoints.caught_up(trial)) is not trial]
        if advanced or self.seconds - self.ledger.sweep.seconds > _CLOCK_SAVED_EVERY_SECONDS:
            self._write(*advanced)
        for trial in advanced:
            self._checkpoints.trim_running(trial)

    def job_ended(self, job: Job, outcome: JobResult) -> None:
        if self._jobs.get(job.trial) != job:
            return  # A superseded attempt.
        del self._jobs[job.trial]
        trial = self._checkpoints.caught_up(self.ledger.trials[job.trial]).paused_or_completed()
        failing = self.ledger.sweep.failing
        if outcome.ending is JobStatus.DONE:
            trial, failing = replace(trial, test=outcome.test), []
        elif outcome.ending is JobStatus.NOT_SAVED:
            raise StorageError(outcome.error)
        elif outcome.ending is JobStatus.WORKER_DIED and self._may_retry(trial):
            self._reporter.warn(
                f"The worker of trial {trial.number} died. It continues after epoch {trial.epochs_done}."
            )
        elif job.until_epoch is None:
            self._halt = f"Trial {trial.number} won, but its test evaluation failed:\n{outcome.error}"
        else:
            trial = replace(trial, state=_STATES.get(outcome.ending, TrialState.FAILED), error=outcome.error)
            failing = failing if trial.state is TrialState.DIVERGED else [*failing, trial.number]
            self._failures.announce(trial)
        self._write(trial, failing=failing)
        self._checkpoints.trim([trial.number])
        if job.until_epoch is not None and outcome.ending is JobStatus.DONE:
            self._reporter.job_ended(trial, self.ledger.sweep)

    def finish(self) -> None:
        """Records how the sweep ended, and raises if that was without a winner."""
        error = NoResultError(self._halt) if self._halt else self._failures.verdict(self.ledger)
        state, message = (SweepState.FAILED, str(error)) if error else (SweepState.FINISHED, None)
        # A run that had nothing to do costs none of the time budget.
        seconds = self.seconds if self.ledger.sweep.state is SweepState.RUNNING else self.ledger.sweep.seconds
        self._write(state=state, error=message, seconds=seconds)
        if error:
            raise error

    def suspend(self) -> None:
        """Puts the running trials to rest, with every epoch that they finished."""
        running = [trial for trial in self.ledger.trials if trial.state is TrialState.RUNNING]
        self._write(
            *(self._checkpoints.caught_up(trial).paused_or_completed() for trial in running),
            state=SweepState.INTERRUPTED,
        )
        self._checkpoints.trim(trial.number for trial in running)

    def _decide(self, workers: int) -> Decision | None:
        if evicted := self._scheduler.evictions(self.ledger.trials):
            self._write(*(replace(trial, state=TrialState.STOPPED) for trial in evicted))
            self._checkpoints.trim(trial.number for trial in evicted)
        limit = self._settings.budget.time
        seconds_left = None if limit is None else limit - self.seconds
        decision = self._scheduler.decide(self.ledger.trials, seconds_left=seconds_left, workers=workers)
        if self._jobs or isinstance(decision, Start | Continue):
            return decision

        trials = self.ledger.trials
        needed = trials[decision.trial] if decision else self.ledger.sweep.rank(trials).winner
        if needed is None or self._checkpoints.has_weights(needed):
            return decision
        if seconds_left is not None and seconds_left < 2 * needed.seconds:
            self._halt = (
                f"The weights of trial {needed.number} are missing or damaged. Raise budget.time to retrain it."
            )
            return None
        self._write(
            replace(self._checkpoints.resumable(needed), test=None, target_epoch=needed.epochs).paused_or_completed()
        )
        return self._decide(workers)

    def _trial_for(self, decision: Decision) -> Trial:
        if isinstance(decision, Evaluate):
            return self.ledger.trials[decision.trial]
        if isinstance(decision, Continue):
            return self._checkpoints.resumable(self.ledger.trials[decision.trial])
        number, point = len(self.ledger.trials), decision.point
        seed = derive_seed(self._settings.search.seed, "trial", number)
        return Trial(number, point.params, point.config, seed, replica_of=decision.replica_of, created_at=time.time())

    def _may_retry(self, trial: Trial) -> bool:
        self._deaths[trial.number, trial.epochs_done] += 1
        return self._deaths[trial.number, trial.epochs_done] <= WORKER_RETRIES

    def _write(self, *trials: Trial, **changes: Any) -> None:
        self.ledger.write(*trials, sweep=replace(self.ledger.sweep, **{"seconds": self.seconds, **changes}))
