"""Turns the scheduler's decisions into jobs, and the jobs' results into ledger entries. It does not use Ray."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpo.core.errors import HpoError, InputError, NoResultError, StorageError
from hpo.core.hashing import derive_seed
from hpo.core.job import Job, JobResult, JobStatus
from hpo.core.trial import Trial, TrialState
from hpo.search.schedulers.scheduler import Continue, Decision, Evaluate, Scheduler, Start
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState
from hpo.sweep.checkpoint_manager import CheckpointManager
from hpo.sweep.failures import FailurePolicy
from hpo.sweep.plan import Plan
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.resume import open_ledger

WORKER_RETRIES = 3
"""How often a job is retried when its worker dies without saving a new checkpoint."""
_CLOCK_SAVED_EVERY_SECONDS = 5
_STATES = {JobStatus.DIVERGED: TrialState.DIVERGED, JobStatus.OUT_OF_MEMORY: TrialState.OUT_OF_MEMORY}


class Controller:
    def __init__(self, ledger: Ledger, plan: Plan, reporter: ProgressReporter, stopwatch: Callable[[], float]) -> None:
        """Starts or continues the sweep in `ledger`. `stopwatch` gives the seconds since this run began."""
        self.ledger, self._settings, self._task, self._reporter = ledger, plan.settings, plan.task, reporter
        self._checkpoints = CheckpointManager(ledger, reporter.warn)
        self._space, retried = open_ledger(self._checkpoints, plan.record(), plan.space, reporter)
        self._scheduler = Scheduler(
            plan.settings, self._space, ledger.sweep.warm_start_trials, has_test_split=plan.task.has_test_split
        )
        self._failures = FailurePolicy(reporter, retried)
        self._stopwatch, self._earlier_seconds = stopwatch, ledger.sweep.seconds
        self._jobs: dict[int, Job] = {}
        """The running jobs, by trial number."""
        self._worker_deaths: Counter[tuple[int, float]] = Counter()
        self._idle_at: tuple[int, int] | None = None
        """The ledger's revision and the number of jobs when the scheduler last had nothing to do."""
        self._fatal: HpoError | None = None
        """An error after which no job is started, and with which the run ends."""

    @property
    def seconds(self) -> float:
        """The sweep's running time, over all its runs."""
        return self._earlier_seconds + self._stopwatch()

    def has_work(self) -> bool:
        """Whether an engine is needed at all. If so, the sweep is now running."""
        if self._decide(workers=1) is None:
            return False
        self._write(state=SweepState.RUNNING)
        return True

    def next_job(self, workers: int) -> Job | None:
        situation = (self.ledger.revision, len(self._jobs))
        if self._fatal or self._failures.should_halt(self.ledger) or situation == self._idle_at:
            return None
        decision = self._decide(workers)
        if decision is None or (isinstance(decision, Evaluate) and decision.trial in self._jobs):
            self._idle_at = situation
            return None
        trial = self._trial_for(decision)
        self._write(trial := replace(trial, attempt=trial.attempt + 1))
        config, objectives = self._space.complete(trial.config), self._settings.objectives
        job = Job(trial.number, trial.attempt, config, trial.seed, objectives, trial.history, None, trial.measurements)
        if not isinstance(decision, Evaluate):
            job = replace(
                job,
                until_epoch=decision.until_epoch,
                rungs=() if self._task.saves_every_result else self._scheduler.policy.rung_epochs(trial.epochs),
                pause_at=_from_now(decision.seconds),
                stop_at=_from_now(self._seconds_left()),
            )
        self._jobs[trial.number] = job
        return job

    def poll(self) -> None:
        """Enters the results that running trials have saved in the ledger."""
        running = [trial for number in self._jobs if (trial := self.ledger.trials[number]).state is TrialState.RUNNING]
        advanced = [found for trial in running if (found := self._checkpoints.with_saved_results(trial)) is not trial]
        if advanced or self.seconds - self.ledger.sweep.seconds > _CLOCK_SAVED_EVERY_SECONDS:
            self._write(*advanced)
        for trial in advanced:
            self._checkpoints.trim_running(trial)

    def should_continue(self, job: Job) -> bool:
        """Decides on a job that has reached a rung with no checkpoint to pause at. A no stops its trial for good."""
        self.poll()
        trial = self.ledger.trials[job.trial]
        if self._scheduler.should_continue(self.ledger.trials, trial):
            # The new target marks the trial as interrupted, should the sweep be killed before the next rung.
            self._write(replace(trial, target_epoch=min(rung for rung in job.rungs if rung > trial.epochs_done)))
            return True
        del self._jobs[job.trial]
        self._record_end(replace(trial, state=TrialState.STOPPED), failing=[])
        self._reporter.job_ended(self.ledger.trials[job.trial], self.ledger.sweep)
        return False

    def job_ended(self, job: Job, result: JobResult) -> None:
        if self._jobs.get(job.trial) != job:
            return  # A superseded attempt, or a job that was refused at a rung.
        del self._jobs[job.trial]
        trial = self._checkpoints.with_saved_results(self.ledger.trials[job.trial]).paused_or_completed()
        failing = self.ledger.sweep.failing
        if result.status is JobStatus.DONE:
            trial, failing = replace(trial, test=result.test), []
            if job.until_epoch is not None and trial.checkpoint_epoch == trial.epochs_done:
                trial = replace(trial, target_epoch=job.until_epoch)  # `should_continue` may have raised it.
        elif result.status is JobStatus.NOT_SAVED:
            raise StorageError(result.error)
        elif result.status is JobStatus.WORKER_DIED and self._may_retry(trial):
            plan = f"continues after epoch {trial.checkpoint_epoch:g}" if trial.checkpoint_epoch else "starts again"
            self._reporter.warn(f"The worker of trial {trial.number} died. The trial {plan}.")
        elif job.until_epoch is None:
            self._fatal = NoResultError(f"Trial {trial.number} won, but its test evaluation failed:\n{result.error}")
        else:
            trial = replace(trial, state=_STATES.get(result.status, TrialState.FAILED), error=result.error)
            failing = failing if trial.state is TrialState.DIVERGED else [*failing, trial.number]
            has_results = trial.history or any(each.history for each in self.ledger.trials)
            if result.status is JobStatus.BAD_METRICS and not has_results:
                self._fatal = InputError(result.error)  # Every other trial would fail in the same way.
            else:
                self._failures.announce(trial)
        self._record_end(trial, failing)
        if job.until_epoch is not None and result.status is JobStatus.DONE:
            self._reporter.job_ended(trial, self.ledger.sweep)

    def finish(self) -> None:
        """Records how the sweep ended, and raises if that was without a winner."""
        error = self._fatal or self._failures.final_error(self.ledger)
        state, message = (SweepState.FAILED, str(error)) if error else (SweepState.FINISHED, None)
        # A run that had nothing to do costs none of the time budget.
        seconds = self.seconds if self.ledger.sweep.state is SweepState.RUNNING else self.ledger.sweep.seconds
        self._write(state=state, error=message, seconds=seconds)
        if error:
            raise error

    def suspend(self) -> None:
        """Records the sweep as interrupted, and its running trials as paused, with every result that they saved."""
        running = [trial for trial in self.ledger.trials if trial.state is TrialState.RUNNING]
        paused = (self._checkpoints.with_saved_results(trial).paused_or_completed() for trial in running)
        self._write(*paused, state=SweepState.INTERRUPTED)
        self._checkpoints.trim(trial.number for trial in running)

    def _decide(self, workers: int) -> Decision | None:
        if evicted := self._scheduler.evictions(self.ledger.trials):
            self._write(*(replace(trial, state=TrialState.STOPPED) for trial in evicted))
            self._checkpoints.trim(trial.number for trial in evicted)
        seconds_left = self._seconds_left()
        decision = self._scheduler.decide(self.ledger.trials, seconds_left=seconds_left, workers=workers)
        if self._jobs or isinstance(decision, Start | Continue):
            return decision

        # The search is over. A winner whose weights are gone is trained again, if there is time.
        trials = self.ledger.trials
        needed = trials[decision.trial] if decision else self.ledger.sweep.rank(trials).winner
        if needed is None or not self._checkpoints.has_lost_weights(needed):
            return decision
        if seconds_left is not None and seconds_left < 2 * needed.seconds:
            self._fatal = NoResultError(
                f"The weights of trial {needed.number} are missing or damaged. Raise budget.time to retrain it."
            )
            return None
        rewound = self._checkpoints.rewound_to_checkpoint(needed)
        self._write(replace(rewound, test=None, target_epoch=needed.epochs).paused_or_completed())
        return self._decide(workers)

    def _trial_for(self, decision: Decision) -> Trial:
        if isinstance(decision, Evaluate):
            return self.ledger.trials[decision.trial]
        if isinstance(decision, Continue):
            trial = self._checkpoints.rewound_to_checkpoint(self.ledger.trials[decision.trial])
        else:
            number, point = len(self.ledger.trials), decision.point
            seed = derive_seed(self._settings.search.seed, "trial", number)
            trial = Trial(
                number, point.params, point.config, seed, replica_of=decision.replica_of, created_at=time.time()
            )
        return replace(trial, state=TrialState.RUNNING, target_epoch=decision.until_epoch)

    def _seconds_left(self) -> float | None:
        return None if self._settings.budget.time is None else self._settings.budget.time - self.seconds

    def _may_retry(self, trial: Trial) -> bool:
        self._worker_deaths[trial.number, trial.checkpoint_epoch] += 1
        return self._worker_deaths[trial.number, trial.checkpoint_epoch] <= WORKER_RETRIES

    def _record_end(self, trial: Trial, failing: list[int]) -> None:
        self._write(trial, failing=failing)
        self._checkpoints.trim([trial.number])

    def _write(self, *trials: Trial, **changes: Any) -> None:
        self.ledger.write(*trials, sweep=replace(self.ledger.sweep, **{"seconds": self.seconds, **changes}))


def _from_now(seconds: float | None) -> float | None:
    return None if seconds is None else time.time() + seconds
