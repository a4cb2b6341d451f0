"""Starts or continues a sweep."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpo.core.errors import Interrupted, StorageError
from hpo.core.files import write_atomically
from hpo.core.job import Job, JobResult
from hpo.results.sweep import Sweep
from hpo.storage.folder import BUILDERS, StrPath, hold, output_folder, require_free
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState
from hpo.sweep.controller import Controller
from hpo.sweep.plan import Plan, make_plan, read_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.signals import SignalHandler
from hpo.tracking.process import MirrorProcess


def run(sweep: StrPath | Mapping[str, Any], output: StrPath | None = None, *, address: str | None = None) -> Sweep:
    """Runs a sweep file, or a dict of the same shape, to its end. Called again, it continues.

    Raises an `HpoError` for bad input or when there is no winner. `address` joins a Ray cluster; a
    Ray that this process has already initialised is used as it is.
    """
    return run_sweep(sweep, output, address=address, overrides=(), reporter=ProgressReporter())


def run_sweep(
    sweep: StrPath | Mapping[str, Any],
    output: StrPath | None,
    *,
    address: str | None,
    overrides: Iterable[str],
    reporter: ProgressReporter,
) -> Sweep:
    began = time.monotonic()
    document, settings = read_sweep(sweep, overrides)
    folder = output_folder(output) / settings.name
    require_free(folder)
    Ledger(folder)  # Refuses a newer format before anything is touched.
    plan = make_plan(document, settings, reporter, output)

    from hpo.engine import cluster, resources

    if not cluster.is_joined(address):
        resources.resolve_resources(settings.resources, resources.this_machine(), document)
    plan.model_factory.fetch_pretrained(plan.space)

    with hold(folder), SignalHandler() as stop:
        reporter.note(f"Sweep '{settings.name}' in {folder}")
        reporter.note(f"Data {plan.images.describe()}")
        controller = Controller(
            Ledger(folder),
            plan.record(),
            settings,
            plan.space,
            card=plan.model_factory.card,
            reporter=reporter,
            stopwatch=lambda: time.monotonic() - began,
        )
        copy_builders(plan, folder)
        driver = Driver(controller, MirrorProcess(folder, plan.tracking_uri, reporter.warn), reporter, stop)
        try:
            if controller.has_work():
                driver.train(plan, address)
            controller.finish()
        finally:
            if controller.ledger.sweep.state in (SweepState.FINISHED, SweepState.FAILED):
                write_final_report(folder, reporter)
            driver.close_mirror()
    return Sweep(folder)


def write_final_report(folder: Path, reporter: ProgressReporter) -> None:
    """The sweep's result is safe by now, so no fault here may turn it into a failure."""
    try:
        from hpo.results.report.page import write_report

        write_report(Sweep(folder))
    except Exception as error:
        reporter.warn(f"The report was not written: {error!r}. `hpo report` tries again.")


def copy_builders(plan: Plan, folder: Path) -> None:
    """A copy of the user's builder files makes the folder's models loadable wherever it goes."""
    try:
        for name, source in plan.model_factory.assets.sources.items():
            (folder / BUILDERS).mkdir(exist_ok=True)
            write_atomically(folder / BUILDERS / name, source)
    except OSError as error:
        raise StorageError.at(folder / BUILDERS, error.strerror) from None


_POLL_SECONDS = 0.25
"""A poll may write to the ledger, which waits for the disk."""


@dataclass
class Driver:
    """The engine's dispatcher: the coordinator, with the mirror, the display and signals seen to."""

    controller: Controller
    mirror: MirrorProcess
    reporter: ProgressReporter
    stop: SignalHandler
    workers: int = 1
    expects_gpu: bool = False
    _polled_at: float = 0.0

    def train(self, plan: Plan, address: str | None) -> None:
        try:
            self._run_on_ray(plan, address)
        except BaseException as error:
            with suppress(StorageError):  # The next run does the same from the files.
                self.controller.suspend()
            # Ray's own handler of SIGTERM exits, and a signal to the whole group breaks Ray under us.
            if self.stop.received or isinstance(error, SystemExit):
                self.stop.received = True
                raise Interrupted from None
            raise

    def _run_on_ray(self, plan: Plan, address: str | None) -> None:
        from hpo.engine import cluster, resources, shipping

        folder, joined = self.controller.ledger.folder, cluster.is_joined(address)
        with cluster.connected(address, folder) as scratch:
            self.stop.listen()
            self.stop.check()
            from hpo.engine.tuner import run_jobs

            nodes = resources.cluster_nodes()
            trial_resources = resources.resolve_resources(plan.settings.resources, nodes, plan.space.document)
            self.expects_gpu = bool(trial_resources.gpus)
            self.reporter.note(f"Trials: {trial_resources.describe(nodes)}")
            images = shipping.for_cluster(plan.images, trial_resources) if joined else plan.images
            run_jobs(self, images, plan.model_factory.assets, trial_resources, folder=folder, scratch=scratch)

    def next_job(self, workers: int) -> Job | None:
        self.workers = workers
        return self.controller.next_job(workers)

    def job_ended(self, job: Job, outcome: JobResult) -> None:
        self.controller.job_ended(job, outcome)
        if self.expects_gpu and self.controller.ledger.trials[job.trial].device == "cpu":
            self.expects_gpu = False
            self.reporter.warn("Trials are given a GPU, but torch cannot use it, so they train on the CPU.")

    def poll(self) -> None:
        self.stop.check()
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        self.controller.poll()
        self._record_run_ids()
        self.reporter.show(self.controller.ledger, self.controller.seconds, self.workers)

    def close_mirror(self) -> None:
        self.mirror.close(hurry=lambda: self.stop.received)
        with suppress(StorageError):  # The mirror reports them again on the next run.
            self._record_run_ids()

    def _record_run_ids(self) -> None:
        ledger, run_ids = self.controller.ledger, self.mirror.take_run_ids()
        parent = run_ids.pop(None, ledger.sweep.mlflow_run_id)
        trials = [replace(t, mlflow_run_id=run_ids[t.number]) for t in ledger.trials if run_ids and t.number in run_ids]
        if trials or parent != ledger.sweep.mlflow_run_id:
            ledger.write(*trials, sweep=replace(ledger.sweep, mlflow_run_id=parent))
