"""The Tune trainable: a reused actor that carries out one job for each Tune trial."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune

from hpo.core.errors import DeviceError
from hpo.core.job import Job, JobResult, JobStatus
from hpo.core.task import JobRunner, RunnerFactory, WorkerResources
from hpo.engine.crashes import recording_crashes
from hpo.engine.resources import TrialResources, cluster_nodes
from hpo.host.environment import STOP_SIGNALS
from hpo.host.memory import held_bytes, release_freed_memory
from hpo.storage.transfer import CheckpointClient

JOB, JOB_RESULT = "job", "job_result"
"""The keys of a Tune trial's config and of its results. The result is None while the job waits at a rung."""
_UNWINDING_SECONDS = 60
_TOLERATED_GROWTH_BYTES = 500e6
"""A worker is replaced once it holds this much more memory between jobs than after its first."""


@dataclass(frozen=True)
class WorkerContext:
    """What every job of a sweep needs. It reaches each worker once, through the object store."""

    runner_factory: RunnerFactory
    checkpoint_actor: Any
    resources: TrialResources
    required_paths: list[Path]
    scratch: Path
    """The driver's. Other nodes do not have it."""


class WorkerRetiredError(Exception):
    """Raised after a job's result has been delivered, since Tune reuses an actor until one of its steps fails."""


class Worker(tune.Trainable):
    """One `step` runs a whole job, unless the job asks at a rung whether to go on.

    The step then returns, and the next one answers: yes, unless the driver has called `refuse` in between.
    """

    def setup(self, config: dict[str, Any], context: WorkerContext) -> None:  # type: ignore[override]
        if not context.resources.gpus:  # Ray would leave all GPUs visible.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # The processes that a trial starts must get these. Ray's handler would turn SIGTERM into the trial's failure.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._context = context
        self._bytes_after_first_job: int | None = None
        self._is_retired = False
        self._runner = self._create_runner()
        self._waiting: _JobThread | None = None
        self._refused = False

    def _create_runner(self) -> JobRunner | JobResult:
        """A worker that cannot train gets, in place of a runner, the result with which it turns its job down."""
        resources, node_id = self._context.resources, ray.get_runtime_context().get_node_id()
        for path in self._context.required_paths:
            if not path.exists():
                return JobResult(JobStatus.NODE_LACKS_DATA, str(path), node_id=node_id)
        cores = resources.cores_on(cluster_nodes()[node_id])
        if cores > resources.cpus and os.environ.get("OMP_NUM_THREADS") == "1":  # Ray's value, for the reserved core.
            os.environ["OMP_NUM_THREADS"] = f"{cores:g}"
        try:
            return self._context.runner_factory(WorkerResources(cores, resources.gpus, Path(self.logdir)))
        except DeviceError as error:
            return JobResult(JobStatus.BAD_DEVICE, str(error))

    def step(self) -> dict[str, Any]:
        if self._is_retired:
            raise WorkerRetiredError("This worker cannot train, or holds too much memory. It makes way for a new one.")
        if isinstance(self._runner, JobResult):
            self._is_retired = True
            return {"done": False, JOB_RESULT: self._runner}
        with recording_crashes(self._context.scratch, job := self.config[JOB]):
            result = self._advance(self._runner, job)
        self._is_retired = result is not None and self._may_be_leaking(result)
        return {"done": result is not None and not self._is_retired, JOB_RESULT: result}

    def _advance(self, runner: JobRunner, job: Job) -> JobResult | None:
        checkpoints = CheckpointClient(self._call_checkpoint_actor, job)

        def run(should_continue: Callable[[], bool]) -> JobResult:
            return runner.run(self._on_own_clock(job), checkpoints, should_continue)

        result: JobResult | None
        if self._waiting is None and not checkpoints.begin():
            result = JobResult(JobStatus.OUT_OF_TIME)
        elif job.rungs:
            thread = self._waiting or _JobThread(run)
            refused, self._refused = self._refused, False
            result = thread.advance(goes_on=not refused)
            self._waiting = thread if result is None else None
        else:
            # On the main thread, where glibc's allocator keeps freed memory as the training code has asked it to.
            result = run(lambda: True)
        return result

    def _on_own_clock(self, job: Job) -> Job:
        """The job's times are the driver's. They are late here by one message's delay, whatever this clock says."""
        drivers_time = self._call_checkpoint_actor("now").result()
        return job.shifted(time.time() - drivers_time)

    def _may_be_leaking(self, result: JobResult) -> bool:
        if self._bytes_after_first_job is None:
            self._bytes_after_first_job = held_bytes()
            return False
        if result.status is JobStatus.OUT_OF_MEMORY:
            return True  # What earlier jobs left behind may be the cause, on a GPU too.
        limit = self._bytes_after_first_job + _TOLERATED_GROWTH_BYTES
        if held_bytes() > limit:
            release_freed_memory()
        return held_bytes() > limit

    def refuse(self) -> None:
        self._refused = True

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def _call_checkpoint_actor(self, *arguments: Any) -> Future[Any]:
        future: Future[Any] = self._context.checkpoint_actor.call.remote(*arguments).future()
        return future


class _JobThread:
    """A job that runs in a thread, so that it can wait at a rung while `Worker.step` returns."""

    def __init__(self, run: Callable[[Callable[[], bool]], JobResult]) -> None:
        self._events: queue.SimpleQueue[JobResult | BaseException | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(run,), daemon=True)

    def advance(self, *, goes_on: bool) -> JobResult | None:
        """Starts the job or answers it. Returns its result, or None once it waits at a rung."""
        if self._thread.is_alive():
            self._answers.put(goes_on)
        else:
            self._thread.start()
        # If a refused job does not end, the timeout fails this step, and Tune replaces the actor.
        event = self._events.get(timeout=None if goes_on else _UNWINDING_SECONDS)
        if isinstance(event, BaseException):
            raise event
        return event

    def _run(self, run: Callable[[Callable[[], bool]], JobResult]) -> None:
        try:
            self._events.put(run(self._wait_for_answer))
        except BaseException as error:
            self._events.put(error)

    def _wait_for_answer(self) -> bool:
        self._events.put(None)
        return self._answers.get()
