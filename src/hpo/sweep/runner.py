"""Starts or continues a sweep: joins the controller, the engine, the MLflow mirror and the display."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hpo.config.document import Document
from hpo.core.errors import NoResultError
from hpo.core.formatting import duration
from hpo.core.job import Deadline
from hpo.engine.interface import Engine
from hpo.results.sweep import Sweep
from hpo.storage.folder import StrPath, hold, keep_copies, output_folder, require_free
from hpo.storage.ledger import Ledger
from hpo.sweep.clock import Clock
from hpo.sweep.controller import Controller
from hpo.sweep.driver import Driver
from hpo.sweep.early_stop import obey_stop
from hpo.sweep.edits import FileWatcher
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.report_writer import ReportWriter
from hpo.sweep.reporter import ProgressReporter, Track
from hpo.sweep.signals import SignalHandler
from hpo.tracking.process import MirrorProcess

_SECONDS_TO_JUDGE_PACE = 5


def run_sweep(
    sweep: StrPath | Mapping[str, Any] | Document,
    output: StrPath | None,
    *,
    engine: Engine,
    reporter: ProgressReporter,
    overrides: Iterable[str] = (),
    mirrored: bool = True,
    began: float | None = None,
) -> Sweep:
    """Runs a sweep file, or a dict of that shape, to its end.

    Without `mirrored`, MLflow catches up on a later run. `began` is the `time.monotonic` from which the time budget
    counts, if that is not now.
    """
    started_at = began or time.monotonic()

    def stopwatch() -> float:
        return time.monotonic() - started_at

    overrides = list(overrides)
    edits = None if isinstance(sweep, Mapping | Document) else FileWatcher(Path(sweep), overrides, output, reporter)
    document, settings = read_sweep(sweep, overrides)
    folder = output_folder(output) / settings.name
    require_free(folder)
    ledger = Ledger(folder)  # Refuses a newer format before anything is touched.
    reporter.phase("Reading the images" if settings.data else "Checking your code")
    # A sweep that has results always gets as far as naming its winner.
    deadline = None if any(t.history for t in ledger.trials) else Clock(settings.budget.time, 0, stopwatch).deadline()
    plan = make_plan(document, settings, reporter, output, track=_giving_up_at(deadline, reporter.track))
    obey_stop(folder, started_at)
    reporter.phase("Loading Ray")
    engine.reserve(settings.resources, document)
    reporter.phase("Preparing the models")
    plan.task.prepare(reporter.note)

    with hold(folder), SignalHandler() as signals:
        reporter.note(f"Sweep '{settings.name}' in {folder}")
        reporter.note(plan.describe_task())
        is_restart = False
        while True:
            controller = Controller(Ledger(folder), plan, reporter, stopwatch)
            # At the command's start, an order to stop the sweep may be one that was meant for an earlier run.
            if controller.carry_out_orders() and is_restart:
                signals.received = True
            obey_stop(folder, started_at)
            keep_copies(folder, plan.task.files_to_keep())
            mirror = MirrorProcess("hpo.sweep.mirror", folder, plan.tracking_uri, reporter.warn) if mirrored else None
            driver = Driver(engine, controller, plan, mirror, reporter, signals, ReportWriter(folder, reporter), edits)
            _drive(driver)
            if driver.next_plan is None:
                break
            plan, is_restart, started_at = driver.next_plan, True, time.monotonic()
            engine.reserve(plan.settings.resources, plan.space.document)
    return Sweep(folder)


def _drive(driver: Driver) -> None:
    """Runs the sweep until it ends, or needs other workers."""
    controller, reporter = driver.controller, driver.reporter
    try:
        if controller.has_work():
            driver.train()
        if driver.next_plan:
            controller.suspend()
        else:
            controller.finish()
    finally:
        reporter.phase("Writing the report")
        driver.report.write()
        reporter.phase("Updating MLflow")
        driver.close_mirror()
        reporter.phase("")


def _giving_up_at(deadline: Deadline | None, track: Track) -> Track:
    """`track`, but it gives up on work, such as decoding images, that would outlast the time budget."""

    def track_within_budget(items: Iterable[Any], total: int, title: str) -> Iterator[Any]:
        began = time.time()
        for done, item in enumerate(track(items, total, title), start=1):
            needed = (time.time() - began) * total / done
            if deadline and time.time() - began > _SECONDS_TO_JUDGE_PACE and began + needed > deadline.at:
                raise NoResultError(
                    f"{title} would take about {duration(needed)}, which leaves none of budget.time for training. "
                    "Raise it, or run `hpo check` on the sweep file first: that fills the cache outside the budget."
                )
            yield item

    return track_within_budget
