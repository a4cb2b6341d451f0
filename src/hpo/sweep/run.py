"""Starts or continues a sweep."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hpo.domain.errors import StorageError
from hpo.domain.files import write_atomically
from hpo.domain.record import SweepState
from hpo.results.sweep import Sweep
from hpo.store.folder import BUILDERS, StrPath, hold, output_folder, require_free
from hpo.store.ledger import Ledger
from hpo.sweep.coordinator import Coordinator
from hpo.sweep.driver import Driver
from hpo.sweep.observer import Observer
from hpo.sweep.plan import Plan, make_plan, read_sweep
from hpo.sweep.signals import StopRequests
from hpo.tracking.link import MirrorLink


def run(sweep: StrPath | Mapping[str, Any], output: StrPath | None = None, *, address: str | None = None) -> Sweep:
    """Runs a sweep file, or a dict of the same shape, to its end. Called again, it continues.

    Raises an `HpoError` for bad input or when there is no winner. `address` joins a Ray cluster; a
    Ray that this process has already initialised is used as it is.
    """
    return run_sweep(sweep, output, address=address, overrides=(), observer=Observer())


def run_sweep(
    sweep: StrPath | Mapping[str, Any],
    output: StrPath | None,
    *,
    address: str | None,
    overrides: Iterable[str],
    observer: Observer,
) -> Sweep:
    began = time.monotonic()
    document, settings = read_sweep(sweep, overrides)
    folder = output_folder(output) / settings.name
    require_free(folder)
    Ledger(folder)  # Refuses a newer format before anything is touched.
    plan = make_plan(document, settings, observer, output)

    from hpo.engine import cluster, resources

    if not cluster.is_joined(address):
        resources.allot(settings.resources, resources.this_machine(), document)
    plan.workshop.fetch_pretrained(plan.space)

    with hold(folder), StopRequests() as stop:
        observer.note(f"Sweep '{settings.name}' in {folder}")
        observer.note(f"Data {plan.images.describe()}")
        coordinator = Coordinator(
            Ledger(folder),
            plan.record(),
            settings,
            plan.space,
            card=plan.workshop.card,
            observer=observer,
            stopwatch=lambda: time.monotonic() - began,
        )
        keep_builders(plan, folder)
        driver = Driver(coordinator, MirrorLink(folder, plan.tracking_uri, observer.warn), observer, stop)
        try:
            if coordinator.has_work():
                driver.train(plan, address)
            coordinator.finish()
        finally:
            if coordinator.ledger.sweep.state in (SweepState.FINISHED, SweepState.FAILED):
                leave_report(folder, observer)
            driver.close_mirror()
    return Sweep(folder)


def leave_report(folder: Path, observer: Observer) -> None:
    """The sweep's result is safe by now, so no fault here may turn it into a failure."""
    try:
        from hpo.results.report.page import write_report

        write_report(Sweep(folder))
    except Exception as error:
        observer.warn(f"The report was not written: {error!r}. `hpo report` tries again.")


def keep_builders(plan: Plan, folder: Path) -> None:
    """A copy of the user's builder files makes the folder's models loadable wherever it goes."""
    try:
        for name, source in plan.workshop.assets.sources.items():
            (folder / BUILDERS).mkdir(exist_ok=True)
            write_atomically(folder / BUILDERS / name, source)
    except OSError as error:
        raise StorageError.at(folder / BUILDERS, error.strerror) from None
