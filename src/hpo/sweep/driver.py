"""The driver's loop while trials run."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from hpo.domain.errors import Interrupted, StorageError
from hpo.domain.job import Job, Outcome
from hpo.sweep.coordinator import Coordinator
from hpo.sweep.observer import Observer
from hpo.sweep.plan import Plan
from hpo.sweep.signals import StopRequests
from hpo.tracking.link import MirrorLink

_POLL_SECONDS = 0.25
"""A poll may write to the ledger, which waits for the disk."""


@dataclass
class Driver:
    """The engine's dispatcher: the coordinator, with the mirror, the display and signals seen to."""

    coordinator: Coordinator
    mirror: MirrorLink
    observer: Observer
    stop: StopRequests
    workers: int = 1
    expects_gpu: bool = False
    _polled_at: float = 0.0

    def train(self, plan: Plan, address: str | None) -> None:
        try:
            self._run_on_ray(plan, address)
        except BaseException as error:
            with suppress(StorageError):  # The next run does the same from the files.
                self.coordinator.suspend()
            # Ray's own handler of SIGTERM exits, and a signal to the whole group breaks Ray under us.
            if self.stop.received or isinstance(error, SystemExit):
                self.stop.received = True
                raise Interrupted from None
            raise

    def _run_on_ray(self, plan: Plan, address: str | None) -> None:
        from hpo.engine import cluster, resources, shipping

        folder, joined = self.coordinator.ledger.folder, cluster.is_joined(address)
        with cluster.connected(address, folder) as scratch:
            self.stop.listen()
            self.stop.check()
            from hpo.engine.tuning import run_jobs

            nodes = resources.cluster_nodes()
            allotment = resources.allot(plan.settings.resources, nodes, plan.space.document)
            self.expects_gpu = bool(allotment.gpus)
            self.observer.note(f"Trials: {allotment.describe(nodes)}")
            images = shipping.for_cluster(plan.images, allotment) if joined else plan.images
            run_jobs(self, images, plan.workshop.assets, allotment, folder=folder, scratch=scratch)

    def next_job(self, workers: int) -> Job | None:
        self.workers = workers
        return self.coordinator.next_job(workers)

    def job_ended(self, job: Job, outcome: Outcome) -> None:
        self.coordinator.job_ended(job, outcome)
        if self.expects_gpu and self.coordinator.ledger.trials[job.trial].device == "cpu":
            self.expects_gpu = False
            self.observer.warn("Trials are given a GPU, but torch cannot use it, so they train on the CPU.")

    def poll(self) -> None:
        self.stop.check()
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        self.coordinator.poll()
        self._record_run_ids()
        self.observer.show(self.coordinator.ledger, self.coordinator.seconds, self.workers)

    def close_mirror(self) -> None:
        self.mirror.close(hurry=lambda: self.stop.received)
        with suppress(StorageError):  # The mirror reports them again on the next run.
            self._record_run_ids()

    def _record_run_ids(self) -> None:
        ledger, run_ids = self.coordinator.ledger, self.mirror.take_run_ids()
        parent = run_ids.pop(None, ledger.sweep.mlflow_run_id)
        trials = [replace(t, mlflow_run_id=run_ids[t.number]) for t in ledger.trials if run_ids and t.number in run_ids]
        if trials or parent != ledger.sweep.mlflow_run_id:
            ledger.write(*trials, sweep=replace(ledger.sweep, mlflow_run_id=parent))
