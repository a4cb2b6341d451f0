"""Turns the scheduler's decisions into jobs, and the jobs' results into ledger entries. It does not use Ray."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpo.config.building import DRAWS_IN_A_LARGER_SPACE, ENUMERABLE
from hpo.core.errors import DeviceError, HpoError, InputError, NoResultError, StorageError
from hpo.core.hashing import derive_seed
from hpo.core.job import WORKER_DEATHS, Job, JobResult, JobStatus, Phase
from hpo.core.trial import BROKEN, RESUMABLE, Trial, TrialState
from hpo.search.schedulers.base import BaseScheduler
from hpo.search.schedulers.decisions import Continue, Decision, Evaluate, Start
from hpo.search.schedulers.scheduler import create_scheduler
from hpo.search.schedulers.time_budget import test_seconds
from hpo.storage.ledger import Ledger
from hpo.storage.records import Order, OrderKind, SweepState
from hpo.storage.transfer import Heartbeats
from hpo.sweep.checkpoint_manager import CheckpointManager
from hpo.sweep.clock import Clock
from hpo.sweep.code_versions import CodeVersions
from hpo.sweep.failures import FailurePolicy
from hpo.sweep.orders import added_trial
from hpo.sweep.plan import Plan
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.resume import open_ledger, record_edit
from hpo.sweep.watchdog import Watchdog

_CLOCK_SAVED_EVERY_SECONDS = 5
_STATES = {
    JobStatus.DIVERGED: TrialState.DIVERGED,
    **dict.fromkeys((JobStatus.OUT_OF_MEMORY, JobStatus.KILLED_FOR_MEMORY), TrialState.OUT_OF_MEMORY),
}


class Controller:
    def __init__(self, ledger: Ledger, plan: Plan, reporter: ProgressReporter, stopwatch: Callable[[], float]) -> None:
        """Starts or continues the sweep in `ledger`. `stopwatch` gives the seconds since this run began."""
        self.ledger, self._settings, self._task, self._reporter = ledger, plan.settings, plan.task, reporter
        self._checkpoints = CheckpointManager(ledger, reporter.warn)
        self._code = CodeVersions(plan.task, ledger.folder)
        self._space, retried = open_ledger(self._checkpoints, plan, self._code, reporter)
        self._scheduler = self._create_scheduler()
        self._failures = FailurePolicy(reporter, retried)
        self.clock = Clock(plan.settings.budget.time, ledger.sweep.seconds, stopwatch)
        self.watchdog = Watchdog(plan.settings)
        self._only_tests = True
        """Whether this run has started no training. It then tests the winner in full, however little time is left."""
        self._jobs: dict[int, Job] = {}
        """The running jobs, by trial number."""
        self._idle_at: tuple[int, int] | None = None
        """The ledger's revision and the number of jobs when the scheduler last had nothing to do."""
        self._fatal: HpoError | None = None
        """An error after which no job is started, and with which the run ends."""

    def _create_scheduler(self) -> BaseScheduler:
        warm_start, has_test_split = self.ledger.sweep.warm_start_trials, self._task.has_test_split
        classes = len(self._task.record.details.get("classes", ()))
        return create_scheduler(self._settings, self._space, warm_start, has_test_split=has_test_split, classes=classes)

    def take_up(self, plan: Plan) -> None:
        """Goes on under an edited sweep file, which must leave the task and the workers as they are."""
        self._settings, self._space = plan.settings, record_edit(self.ledger, plan, self._reporter)
        self._scheduler, self._idle_at = self._create_scheduler(), None
        self.clock.budget, self.watchdog.budget = plan.settings.budget.time, plan.settings.budget

    def carry_out_orders(self) -> bool:
        """Enters each new order's effect in the ledger, with the fact that it is done. True if the sweep is to stop."""
        waiting = {number: order for number, order in self.ledger.orders().items() if not order.done}
        for number, order in waiting.items():
            try:
                trials = self._trials_changed_by(order)
                order = replace(order, trial=trials[0].number) if trials else order
            except InputError as error:
                trials, order = [], replace(order, refusal=str(error))
                self._reporter.warn(f"An order of `hpo add` is refused. {error}")
            self.ledger.write(*trials, sweep=self.ledger.sweep, order=(number, replace(order, done=True)))
            for trial in trials:
                self._reporter.note(
                    f"trial {trial.number} {'added' if trial.state in RESUMABLE else 'stopped'} on request"
                )
            self._checkpoints.trim(trial.number for trial in trials if trial.number not in self._jobs)
        return any(order.kind is OrderKind.STOP_SWEEP for order in waiting.values())

    def _trials_changed_by(self, order: Order) -> list[Trial]:
        if order.kind is OrderKind.ADD_TRIAL:
            trial = added_trial(order, self.ledger, self._space)
            return [replace(trial, measurements=self._task.measurements_of(trial.config))]
        if order.trial is None or self.ledger.trials[order.trial].state not in RESUMABLE:
            return []
        # If it is running, `overdue_jobs` then has its worker killed.
        return [
            replace(self._checkpoints.with_saved_results(self.ledger.trials[order.trial]), state=TrialState.STOPPED)
        ]

    def has_work(self) -> bool:
        """Whether an engine is needed at all. If so, the sweep is now running."""
        if self._decide(workers=1) is None:
            return False
        self._write(state=SweepState.RUNNING, clock_origin=time.time() - self.clock.seconds)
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
        trial = replace(trial, attempt=trial.attempt + 1)
        self._write(trial)
        if not isinstance(decision, Evaluate):
            self._only_tests = False
        self._jobs[trial.number] = self._job_for(trial, decision, workers)
        return self._jobs[trial.number]

    def _job_for(self, trial: Trial, decision: Decision, workers: int) -> Job:
        job = Job(
            trial=trial.number,
            attempt=trial.attempt,
            config=self._space.complete(trial.config),
            seed=trial.seed,
            objectives=self._settings.objectives,
            history=trial.history,
            until_epoch=None,
            measurements=trial.measurements,
            timings=trial.timings,
            earlier_code=self._code.code_for_job(trial),
            sweep_uuid=self.ledger.sweep.uuid,
            is_replica=trial.replica_of is not None,
            fold=trial.fold,
            params=trial.params if self._space.schema.is_define_by_run else {},
            parent=trial.parent,
            clock_origin=None if self._only_tests else time.time() - self.clock.seconds,
        )
        if self._settings.budget.time and not self._only_tests:
            ranking = self.ledger.sweep.rank(self.ledger.trials)
            best = ranking.metric.best_result(ranking.scored[0].history) if ranking.scored else None
            # A replica's score counts whether or not it is a record, so only its own earlier ones are to be beaten.
            to_beat = best if trial.replica_of is None else None
            job = replace(job, deadline=self.clock.deadline(test_seconds(ranking)), result_to_beat=to_beat)
        if isinstance(decision, Evaluate):
            is_last_job = not self._jobs and self._settings.confirmation is None
            job = replace(job, idle_workers=workers - 1 if is_last_job else 0)
        else:
            job = replace(
                job,
                until_epoch=decision.until_epoch,
                until_seconds=decision.until_seconds,
                rungs=() if self._task.saves_every_result else self._scheduler.halving.rung_epochs(trial.epochs),
                pause_at=None if decision.pause_after is None else time.time() + decision.pause_after,
            )
        return job

    def poll(self) -> None:
        """Enters the results that running trials have saved in the ledger."""
        running = [trial for number in self._jobs if (trial := self.ledger.trials[number]).state is TrialState.RUNNING]
        updated = map(self._checkpoints.with_saved_results, running)
        advanced = [after for before, after in zip(running, updated, strict=True) if after is not before]
        self.clock.has_trained |= bool(advanced)
        if advanced or self.clock.charged_seconds - self.ledger.sweep.seconds > _CLOCK_SAVED_EVERY_SECONDS:
            self._write(*advanced)
        for trial in advanced:
            self._checkpoints.trim_running(trial)

    def note_heartbeats(self, heartbeats: Heartbeats) -> None:
        self.watchdog.update(self._jobs, heartbeats)
        self.clock.has_trained |= any(heartbeat.phase is Phase.TRAINING for heartbeat in heartbeats.values())

    def overdue_jobs(self, workers: int) -> list[tuple[Job, JobResult]]:
        """The jobs that have stalled, or have outlasted the time budget."""
        trials = self.ledger.trials
        has_winner = any(trial.history and trial.in_space and trial.state not in BROKEN for trial in trials)
        endings = (
            (job, self.watchdog.overdue(job, trials[job.trial], has_winner=has_winner, workers=workers))
            for job in self._jobs.values()
        )
        return [(job, result) for job, result in endings if result is not None]

    def should_continue(self, job: Job) -> bool:
        """Decides on a job that has reached a rung with no checkpoint to pause at. A no stops its trial for good."""
        self.poll()
        trial = self.ledger.trials[job.trial]
        if trial.state is TrialState.RUNNING and self._scheduler.should_continue(self.ledger.trials, trial):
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
        trial = self._checkpoints.with_saved_results(self.ledger.trials[job.trial])
        self.clock.has_trained |= len(trial.history) > len(job.history)
        is_stopped = result.status is JobStatus.PRUNED or trial.state is TrialState.STOPPED
        if not job.is_test:
            trial = trial.paused_or_completed()
        failing = self.ledger.sweep.failing
        if is_stopped and not job.is_test:
            trial = replace(trial, state=TrialState.STOPPED)
            failing = [] if result.status is JobStatus.PRUNED else failing
        elif result.status is JobStatus.DONE:
            test = result.test and self._task.with_paths(result.test)
            trial, failing = replace(trial, test=test, timings=result.timings or trial.timings), []
            if job.until_epoch is not None and trial.checkpoint_epoch == trial.epochs_done:
                trial = replace(trial, target_epoch=job.until_epoch)  # `should_continue` may have raised it.
        elif result.status is JobStatus.NOT_SAVED:
            raise StorageError(result.error)
        elif result.status is JobStatus.BAD_DEVICE:
            raise DeviceError(f"{result.error}\nNo trial is lost: the same command continues the sweep.")
        elif result.status is JobStatus.NODE_LACKS_DATA:
            pass  # The trial is now paused short of its target, so it is the next to continue.
        elif result.status in WORKER_DEATHS and self._may_retry(trial, result):
            self._announce_retry(trial, result)
        elif job.is_test:
            cause = (
                "Time ran out. Run the same command again." if result.status is JobStatus.OUT_OF_TIME else result.error
            )
            self._fatal = NoResultError(f"Trial {trial.number} won, but its test evaluation failed:\n{cause}")
        elif result.status is JobStatus.OUT_OF_TIME:
            if result.error:
                self._reporter.warn(f"trial {trial.number} was stopped when the time budget ended. {result.error}")
        elif trial.history and (result.status is JobStatus.STALLED or self._leads_under_time_budget(trial)):
            # Its validated weights are as good as before, so it keeps its score.
            state = TrialState.COMPLETED if trial.state is TrialState.COMPLETED else TrialState.STOPPED
            trial = replace(trial, state=state, error=result.error)
            self._reporter.warn(f"trial {trial.number} was stopped, and keeps its score. {result.error}")
        else:
            trial = replace(trial, state=_STATES.get(result.status, TrialState.FAILED), error=result.error)
            failing = failing if trial.state is TrialState.DIVERGED else [*failing, trial.number]
            self._announce_failure(trial, result)
        self._record_end(trial, failing)
        self._failures.announce_warning(result.warning)
        if self._settings.data is not None:  # A function may report a metric of that name.
            self._failures.announce_micro_batches(trial, since=len(job.history))
        if not job.is_test and result.status in (JobStatus.DONE, JobStatus.PRUNED):
            self._reporter.job_ended(trial, self.ledger.sweep)

    def _announce_retry(self, trial: Trial, death: JobResult) -> None:
        if self.ledger.checkpoints.snapshots(trial.number):
            next_step = "continues from its last snapshot"
        elif trial.checkpoint_epoch:
            next_step = f"continues after epoch {trial.checkpoint_epoch:g}"
        else:
            next_step = "starts again"
        last_line = str(death.error).strip().rpartition("\n")[2]
        self._reporter.warn(f"The worker of trial {trial.number} died, and the trial {next_step}. {last_line}")

    def _announce_failure(self, trial: Trial, result: JobResult) -> None:
        has_results = any(not r.intermediate for each in (trial, *self.ledger.trials) for r in each.history)
        if result.status is JobStatus.BAD_METRICS and not has_results:
            self._fatal = InputError(result.error)  # Every other trial would fail in the same way.
        else:
            self._failures.announce(trial)

    def finish(self) -> None:
        """Records how the sweep ended, and raises if that was without a winner."""
        self._explain_unused_trials()
        error = self._fatal or self._failures.final_error(self.ledger, self.clock)
        state, message = (SweepState.FAILED, str(error)) if error else (SweepState.FINISHED, None)
        self._write(state=state, error=message)
        if error:
            raise error

    def suspend(self) -> None:
        """Records the sweep as interrupted, and its running trials as paused, with every result that they saved."""
        running = [trial for trial in self.ledger.trials if trial.state is TrialState.RUNNING]
        paused = (self._checkpoints.with_saved_results(trial).paused_or_completed() for trial in running)
        self._write(*paused, state=SweepState.INTERRUPTED)
        self._checkpoints.trim(trial.number for trial in running)

    def _explain_unused_trials(self) -> None:
        tried, is_grid = sum(trial.uses_budget for trial in self.ledger.trials), self._settings.search.sampler == "grid"
        if not self._scheduler.searcher.is_exhausted or (is_grid and self._settings.trial_limit is None):
            return
        if is_grid or self._space.size <= ENUMERABLE:
            self._reporter.note(
                f"No new trial was started after {tried}: every valid point of the space has been tried."
            )
        else:
            self._reporter.warn(
                f"No new trial was started after {tried}: {DRAWS_IN_A_LARGER_SPACE:,} random draws found no valid "
                "point that is untried. Narrow the ranges to where the constraints hold."
            )

    def _decide(self, workers: int) -> Decision | None:
        if evicted := self._scheduler.evictions(self.ledger.trials):
            self._write(*(replace(trial, state=TrialState.STOPPED) for trial in evicted))
            self._checkpoints.trim(trial.number for trial in evicted)
        seconds_left = self.clock.seconds_left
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
            trial = replace(trial, measurements=self._task.measurements_of(point.config))
            if decision.replica_of is not None:
                original = self.ledger.trials[decision.replica_of]
                trial = replace(trial, code_digest=original.code_digest, added=original.added, parent=original.parent)
                trial = replace(trial, fold=decision.fold, folds=self._settings.folds)
        if not self._code.is_outdated(trial):
            trial = replace(trial, code_digest=self._code.todays_digest(trial.config))
        trial = replace(trial, target_epoch=decision.until_epoch, target_seconds=decision.until_seconds)
        # A test score from an earlier run was that of weights which may now be replaced.
        return replace(trial, state=TrialState.RUNNING, test=None)

    def _leads_under_time_budget(self, trial: Trial) -> bool:
        """Whether the trial has the best validated weights, which win even if its training breaks afterwards."""
        if self._settings.budget.time is None or not self._task.saves_every_result:
            return False
        trials = [trial if other.number == trial.number else other for other in self.ledger.trials]
        return trial in self.ledger.sweep.rank(trials).scored[:1]

    def _may_retry(self, trial: Trial, death: JobResult) -> bool:
        saved = (trial.number, trial.checkpoint_epoch, *self.ledger.checkpoints.snapshots(trial.number))
        return self._failures.may_retry(saved, death)

    def _record_end(self, trial: Trial, failing: list[int]) -> None:
        self._write(trial, failing=failing)
        self._checkpoints.trim([trial.number])

    def _write(self, *trials: Trial, **changes: Any) -> None:
        sweep = replace(self.ledger.sweep, seconds=self.clock.charged_seconds, **changes)
        self.ledger.write(*trials, sweep=sweep.with_domains_of(trials))
