"""Starts or continues a sweep: joins the controller, the engine, the MLflow mirror and the display."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpo.core.errors import Interrupted, StorageError
from hpo.core.files import write_atomically
from hpo.core.job import Job, JobResult
from hpo.core.task import Task
from hpo.engine.interface import Engine
from hpo.engine.ray_engine import RayEngine
from hpo.results.sweep import Sweep
from hpo.storage.folder import StrPath, hold, output_folder, require_free
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState
from hpo.sweep.controller import Controller
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.signals import SignalHandler
from hpo.sweep.tasks import outputs_of
from hpo.tracking.process import MirrorProcess

_POLL_SECONDS = 0.25
"""A poll may write to the ledger, which waits for the disk."""


def run(sweep: StrPath | Mapping[str, Any], output: StrPath | None = None, *, address: str | None = None) -> Sweep:
    """Runs a sweep to its end. Called again with the same sweep, it continues.

    Args:
        sweep: The path of a sweep file, or a dict of the same shape. In a dict, a function that is defined at the top
            level of a file may stand in place of `"file.py:name"`.
        output: The folder that holds sweeps. The default is `HPO_OUTPUT`, else `experiments/runs`.
        address: A Ray cluster to join, as `HOST:PORT` or `auto`. Without it, a Ray that this process has already
            initialised is used and left running, and if there is none, a private one is started.

    Raises:
        HpoError: The input is bad, or the sweep ended without a winner.

    Example:
        >>> sweep = hpo.run("search_spaces/vit.yaml", output="runs")
        >>> sweep.best.params, sweep.best.test_accuracy
    """
    return run_sweep(sweep, output, engine=RayEngine(address), reporter=ProgressReporter())


def run_sweep(
    sweep: StrPath | Mapping[str, Any],
    output: StrPath | None,
    *,
    engine: Engine,
    reporter: ProgressReporter,
    overrides: Iterable[str] = (),
    mirrored: bool = True,
) -> Sweep:
    """`run`, with the engine and the display given. Without `mirrored`, MLflow catches up on a later run."""
    began = time.monotonic()
    document, settings = read_sweep(sweep, overrides)
    folder = output_folder(output) / settings.name
    require_free(folder)
    Ledger(folder)  # Refuses a newer format before anything is touched.
    plan = make_plan(document, settings, reporter, output)
    engine.reserve(settings.resources, document)
    plan.task.prepare()

    with hold(folder), SignalHandler() as signals:
        reporter.note(f"Sweep '{settings.name}' in {folder}")
        reporter.note(plan.describe_task())
        controller = Controller(Ledger(folder), plan, reporter, stopwatch=lambda: time.monotonic() - began)
        _copy_task_files(plan.task, folder)
        mirror = MirrorProcess("hpo.sweep.mirror", folder, plan.tracking_uri, reporter.warn) if mirrored else None
        driver = Driver(controller, mirror, reporter, signals)
        try:
            if controller.has_work():
                driver.train(engine, plan.task)
            controller.finish()
        finally:
            if controller.ledger.sweep.state in (SweepState.FINISHED, SweepState.FAILED):
                write_final_report(folder, reporter)
            driver.close_mirror()
    return Sweep(folder)


def write_sweep_report(sweep: Sweep) -> Path:
    from hpo.results.report.page import write_report

    return write_report(sweep, outputs_of(sweep._record.task.kind))


def write_final_report(folder: Path, reporter: ProgressReporter) -> None:
    """The sweep's result is safe by now, so no fault here may turn it into a failure."""
    try:
        write_sweep_report(Sweep(folder))
    except Exception as error:
        reporter.warn(f"The report was not written: {error!r}. `hpo report` tries again.")


def _copy_task_files(task: Task, folder: Path) -> None:
    for name, content in task.files_to_keep().items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)
        except OSError as error:
            raise StorageError.at(folder / name, error.strerror) from None


@dataclass
class Driver:
    """The engine's Dispatcher. It hands on the controller's jobs, and serves the mirror, display and signals."""

    controller: Controller
    mirror: MirrorProcess | None
    reporter: ProgressReporter
    signals: SignalHandler
    _workers: int = 1
    _expects_gpu: bool = False
    _polled_at: float = 0.0

    def train(self, engine: Engine, task: Task) -> None:
        ledger = self.controller.ledger
        try:
            engine.run(self, task, ledger.checkpoints, ledger.folder)
        except BaseException as error:
            with suppress(StorageError):  # The next run does the same from the files.
                self.controller.suspend()
            # Ray's own handler of SIGTERM exits, and a signal to the whole group breaks Ray under us.
            if self.signals.received or isinstance(error, SystemExit):
                self.signals.received = True
                raise Interrupted from None
            raise

    def engine_started(self) -> None:
        self.signals.listen()
        self.signals.check()

    def workers_found(self, description: str, *, have_gpus: bool) -> None:
        self._expects_gpu = have_gpus
        self.reporter.note(f"Trials: {description}")

    def next_job(self, workers: int) -> Job | None:
        self._workers = workers
        return self.controller.next_job(workers)

    def should_continue(self, job: Job) -> bool:
        return self.controller.should_continue(job)

    def job_ended(self, job: Job, result: JobResult) -> None:
        self.controller.job_ended(job, result)
        if self._expects_gpu and self.controller.ledger.trials[job.trial].device == "cpu":
            self._expects_gpu = False
            self.reporter.warn("Trials are given a GPU, but torch cannot use it, so they train on the CPU.")

    def poll(self) -> None:
        self.signals.check()
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        self.controller.poll()
        self._record_run_ids()
        self.reporter.show(self.controller.ledger, self.controller.seconds, self._workers)

    def close_mirror(self) -> None:
        if self.mirror is not None:
            self.mirror.close(hurry=lambda: self.signals.received)
        with suppress(StorageError):  # The mirror reports them again on the next run.
            self._record_run_ids()

    def _record_run_ids(self) -> None:
        ledger, run_ids = self.controller.ledger, self.mirror.take_run_ids() if self.mirror else {}
        parent = run_ids.pop(None, ledger.sweep.mlflow_run_id)
        trials = [replace(t, mlflow_run_id=run_ids[t.number]) for t in ledger.trials if run_ids and t.number in run_ids]
        if trials or parent != ledger.sweep.mlflow_run_id:
            ledger.write(*trials, sweep=replace(ledger.sweep, mlflow_run_id=parent))
