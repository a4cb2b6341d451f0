"""Stands between the engine and the controller while trials run."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from hpo.core.errors import InputError, Interrupted, StorageError
from hpo.core.formatting import duration
from hpo.core.job import WORKER_DEATHS, Job, JobResult
from hpo.engine.interface import LONGEST_WAIT_SECONDS, Engine
from hpo.storage.transfer import Heartbeats
from hpo.sweep.budget_advice import advice_from_estimates, advice_from_results
from hpo.sweep.code_versions import CodeVersions
from hpo.sweep.controller import Controller
from hpo.sweep.edits import FileWatcher
from hpo.sweep.plan import Plan
from hpo.sweep.report_writer import ReportWriter
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.resume import require_continuable
from hpo.sweep.signals import SignalHandler
from hpo.tracking.process import MirrorProcess

_POLL_SECONDS = 0.25
"""A poll may write to the ledger, which waits for the disk."""
_TRIALS_TO_JUDGE_BUDGET = 3
_REMINDER_SECONDS = 60


@dataclass
class Driver:
    """The engine's Dispatcher. It hands on the controller's jobs, and serves everything beside them."""

    engine: Engine
    controller: Controller
    plan: Plan
    mirror: MirrorProcess | None
    reporter: ProgressReporter
    signals: SignalHandler
    report: ReportWriter
    edits: FileWatcher | None
    next_plan: Plan | None = None
    """That of an edit to the sweep file which calls for new workers. No further job is handed out."""
    _workers: int = 1
    _expects_gpu: bool = False
    _polled_at: float = 0.0
    _has_judged_budget: bool = False
    _waiting_since: float | None = None
    _last_reminder: tuple[str, float] | None = None

    def train(self) -> None:
        ledger = self.controller.ledger
        self.reporter.phase("Starting Ray")
        try:
            self.engine.run(self, self.plan.task, ledger.checkpoints, ledger.folder)
        except BaseException as error:
            with suppress(StorageError):  # The next run does the same from the files.
                self.controller.suspend()
            # Ray's own handler of SIGTERM exits, and a signal to the whole group breaks Ray under us.
            if self.signals.received or isinstance(error, SystemExit):
                self.signals.received = True
                raise Interrupted from None
            raise
        self._take_up_edit(is_last_chance=True)
        if self.next_plan and not self._accepts(self.next_plan):  # The last jobs may have given the first scores.
            self.next_plan = self.plan

    def warn(self, message: str) -> None:
        self.signals.check()
        self.reporter.warn(message)

    def engine_started(self) -> None:
        self.signals.listen()
        self.signals.check()

    def waiting_for(self, what: str) -> None:
        self._follow_orders()
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            self.reporter.phase("Waiting for a node")
        waited, left = time.monotonic() - self._waiting_since, self.controller.clock.seconds_left
        # If the budget was spent before the wait, only the winner's test remains, and no deadline limits that.
        is_out_of_time = left is not None and -waited < left <= 0
        if is_out_of_time or waited > LONGEST_WAIT_SECONDS:
            raise InputError(
                f"{'The time budget ended' if is_out_of_time else 'Gave up'} after {duration(waited)} of waiting for "
                f"{what}. This run is not charged. `ray status` shows what the cluster has and is starting. Start a "
                "worker or change `resources`, and run the same command again."
            )
        if (reminder := (what, waited // _REMINDER_SECONDS)) != self._last_reminder:
            self._last_reminder = reminder
            self.reporter.note(f"Waiting for {what}")

    def workers_found(self, description: str, *, cpus: float, gpus: float) -> None:
        self._expects_gpu = bool(gpus)
        self.reporter.note(f"Trials: {description}")
        self._advise(advice_from_estimates(self.plan.settings, self.plan.space, self.plan.task, cpus, gpus))
        self.reporter.phase("Starting the workers")

    def next_job(self, workers: int) -> Job | None:
        self._workers = workers
        return None if self.next_plan else self.controller.next_job(workers)

    def should_continue(self, job: Job) -> bool:
        return self.controller.should_continue(job)

    def job_ended(self, job: Job, result: JobResult) -> None:
        if result.status in WORKER_DEATHS:
            self.signals.check()  # The signal that stops the sweep may have reached the worker too.
        self.controller.job_ended(job, result)
        if self._expects_gpu and self.controller.ledger.trials[job.trial].device == "cpu":
            self._expects_gpu = False
            self.reporter.warn("HPO_LOGICAL_GPUS is set, so trials train on the CPU while they hold a GPU.")
        trials = self.controller.ledger.trials
        if not self._has_judged_budget and self._can_judge_budget():
            self._advise(advice_from_results(self.plan.settings, self.plan.space, trials))
            self._has_judged_budget = True

    def overdue_jobs(self) -> list[tuple[Job, JobResult]]:
        return self.controller.overdue_jobs(self._workers)

    def poll(self, heartbeats: Heartbeats) -> None:
        self.signals.check()
        self.controller.note_heartbeats(heartbeats)
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        self.controller.poll()
        self._follow_orders()
        self._take_up_edit()
        self._record_run_ids()
        controller = self.controller
        self.reporter.show(controller.ledger, controller.watchdog.heartbeats, controller.clock.seconds, self._workers)
        self.report.write_if_due()

    def _follow_orders(self) -> None:
        if self.controller.carry_out_orders():  # `|=` would overwrite a signal that arrives during the call.
            self.signals.received = True
        self.signals.check()

    def _take_up_edit(self, *, is_last_chance: bool = False) -> None:
        try:
            plan = self.edits.new_plan(wait=is_last_chance) if self.edits else None
        except InputError as error:
            self._refuse_edit(error)
            return
        if plan is None or not self._accepts(plan):
            return
        if is_last_chance or self.next_plan or not self.plan.has_workers_for(plan):
            self.next_plan = plan
            self.reporter.note("The edit to the sweep file takes effect with new workers, once the running jobs end.")
        else:
            self.controller.take_up(plan)
            self.plan = replace(plan, task=self.plan.task)

    def _accepts(self, plan: Plan) -> bool:
        ledger = self.controller.ledger
        try:
            if plan.settings.name != self.plan.settings.name:
                raise plan.space.document.error(("name",), "Another name is another sweep. Start that with `hpo run`.")
            require_continuable(ledger, plan, CodeVersions(plan.task, ledger.folder), ledger.trials)
            if plan.settings.resources != self.plan.settings.resources:
                self.engine.reserve(plan.settings.resources, plan.space.document)
        except InputError as error:
            self._refuse_edit(error)
            return False
        return True

    def _refuse_edit(self, error: InputError) -> None:
        self.reporter.warn(f"The edit to the sweep file is not taken up, and the sweep goes on as it was.\n{error}")

    def close_mirror(self) -> None:
        if self.mirror is not None:
            # A run that trains nothing is not charged, so it gives MLflow all the time that it needs to catch up.
            deadline = self.controller.clock.deadline() if self.controller.clock.has_trained else None
            self.mirror.close(hurry=lambda: self.signals.received, exit_at=deadline.exit_at if deadline else math.inf)
        with suppress(StorageError):  # The mirror reports them again on the next run.
            self._record_run_ids()

    def _can_judge_budget(self) -> bool:
        """Once a few trials have been timed, or any has and a quarter of the time is gone."""
        timed = sum(bool(trial.history) for trial in self.controller.ledger.trials)
        is_late = self.controller.clock.seconds > (self.plan.settings.budget.time or math.inf) / 4
        return timed >= (1 if is_late else _TRIALS_TO_JUDGE_BUDGET)

    def _advise(self, advice: str | None) -> None:
        if advice is not None:
            self.reporter.warn(advice)
            self._has_judged_budget = True

    def _record_run_ids(self) -> None:
        if self.mirror is not None:
            self.controller.ledger.note_run_ids(self.mirror.take_run_ids())
