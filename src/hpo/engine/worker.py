"""The Tune trainable: a reused actor that carries out one job for each Tune trial."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune

from hpo.core.job import JobResult, JobStatus
from hpo.core.task import RunnerFactory, WorkerResources
from hpo.storage.transfer import CheckpointClient

JOB, JOB_RESULT = "job", "job_result"
"""The keys of a Tune trial's config and of its results. The result is None while the job waits at a rung."""
_UNWINDING_SECONDS = 60


@dataclass(frozen=True)
class WorkerContext:
    """What every job of a sweep needs. It reaches each worker once, through the object store."""

    runner_factory: RunnerFactory
    checkpoint_actor: Any
    cpus: float
    gpus: float


class Worker(tune.Trainable):
    """One `step` runs a whole job, unless the job asks at a rung whether to go on.

    The step then returns, and the next one answers: yes, unless the driver has called `refuse` in between.
    """

    def setup(self, config: dict[str, Any], context: WorkerContext) -> None:  # type: ignore[override]
        if home := os.environ.get("HPO_REAL_HOME"):  # A private Ray is started with another HOME.
            os.environ["HOME"] = home
        self._context = context
        self._runner = context.runner_factory(WorkerResources(context.cpus, context.gpus, Path(self.logdir)))
        self._waiting: _JobThread | None = None
        self._refused = False

    def step(self) -> dict[str, Any]:
        job = self.config[JOB]
        checkpoints = CheckpointClient(self._call_checkpoint_actor, job)
        run = partial(self._runner.run, job, checkpoints)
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
        return {"done": result is not None, JOB_RESULT: result}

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
