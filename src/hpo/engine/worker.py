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

from hpo.core.job import JobResult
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

    The step then returns, and Tune's scheduler decides. Another step means yes, and the end of the Tune trial means no.
    """

    def setup(self, config: dict[str, Any], context: WorkerContext) -> None:  # type: ignore[override]
        if home := os.environ.get("HPO_REAL_HOME"):  # A private Ray is started with another HOME.
            os.environ["HOME"] = home
        self._context = context
        self._runner = context.runner_factory(WorkerResources(context.cpus, context.gpus, Path(self.logdir)))
        self._waiting: _JobThread | None = None

    def step(self) -> dict[str, Any]:
        job = self.config[JOB]
        run = partial(self._runner.run, job, CheckpointClient(self._call_checkpoint_actor, job))
        if job.rungs:
            thread = self._waiting or _JobThread(run)
            result = thread.advance()
            self._waiting = thread if result is None else None
        else:
            # On the main thread, where glibc's allocator keeps freed memory as the training code has asked it to.
            result = run(lambda: True)
        return {"done": result is not None, JOB_RESULT: result}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Ends a job that was refused at a rung. If it does not end, Tune replaces this actor."""
        waiting, self._waiting = self._waiting, None
        return waiting is None or waiting.stop()

    def cleanup(self) -> None:
        self.reset_config({})

    def _call_checkpoint_actor(self, *arguments: Any) -> Future[Any]:
        future: Future[Any] = self._context.checkpoint_actor.call.remote(*arguments).future()
        return future


class _JobThread:
    """A job that runs in a thread, so that it can wait at a rung while `Worker.step` returns."""

    def __init__(self, run: Callable[[Callable[[], bool]], JobResult]) -> None:
        self._events: queue.SimpleQueue[JobResult | BaseException | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(run,), daemon=True)

    def advance(self) -> JobResult | None:
        """Lets the job run until it ends, or until it waits at a rung, which gives None."""
        if self._thread.is_alive():
            self._answers.put(True)
        else:
            self._thread.start()
        event = self._events.get()
        if isinstance(event, BaseException):
            raise event
        return event

    def stop(self) -> bool:
        """Tells the waiting job not to go on, and returns whether it has ended."""
        self._answers.put(False)
        self._thread.join(_UNWINDING_SECONDS)
        return not self._thread.is_alive()

    def _run(self, run: Callable[[Callable[[], bool]], JobResult]) -> None:
        try:
            self._events.put(run(self._wait_for_answer))
        except BaseException as error:
            self._events.put(error)

    def _wait_for_answer(self) -> bool:
        self._events.put(None)
        return self._answers.get()
