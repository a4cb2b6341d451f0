"""What the sweep and an engine ask of each other. This module does not import Ray."""

from pathlib import Path
from typing import Protocol

from hpo.config.document import Document
from hpo.config.settings import Resources
from hpo.core.job import Job, JobResult
from hpo.core.task import Task
from hpo.storage.checkpoints import Checkpoints
from hpo.storage.transfer import Heartbeats

LONGEST_WAIT_SECONDS = 1800
"""For a cluster's first usable node."""
NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
OWN_PRIORITY = {"RAY_worker_niceness": "0"}
"""Ray adds this to a worker's niceness. With its default of 15, a busy machine gives a worker almost no time."""


class Dispatcher(Protocol):
    """The sweep, as an engine sees it."""

    def warn(self, message: str) -> None:
        """Tells the user of trouble with the engine."""

    def engine_started(self) -> None:
        """Called once Ray runs, which replaces signal handlers, and before anything else."""

    def waiting_for(self, what: str) -> None:
        """Called again and again while no node can run a trial. It raises once the sweep can wait no longer."""

    def workers_found(self, description: str, *, cpus: float, gpus: float) -> None:
        """`cpus` and `gpus` are what each trial gets."""

    def next_job(self, workers: int) -> Job | None:
        """None means "not now" while jobs are running, and "finished" when none is."""

    def should_continue(self, job: Job) -> bool:
        """Answers a job that waits at one of its rungs. The result of a job that was refused is ignored."""

    def job_ended(self, job: Job, result: JobResult) -> None: ...

    def poll(self, heartbeats: Heartbeats) -> None:
        """Called several times a second, with the heartbeats that are new. Whatever it raises ends the run."""

    def overdue_jobs(self) -> list[tuple[Job, JobResult]]:
        """The jobs whose workers the engine is to kill, each with the result to pass to `job_ended` afterwards."""


class Engine(Protocol):
    def reserve(self, resources: Resources, document: Document) -> None:
        """Notes what each trial needs. Raises an InputError if it is already clear that no machine has it."""

    def run(self, dispatcher: Dispatcher, task: Task, checkpoints: Checkpoints, folder: Path) -> None:
        """Runs the dispatcher's jobs until it has none left. `folder` is the sweep's."""
