"""Runs an Optuna objective on Ray's workers, each with its own GPUs, while its study stays in the script's process.

A worker's `trial` and `study` are stand-ins. They send each attribute and each call to the driver, and wait for it.
"""

import io
import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import optuna
import ray
from ray.cloudpickle import CloudPickler

from hpo.config.settings import Resources
from hpo.engine.autoscaling import wait_for_room
from hpo.engine.interface import OWN_PRIORITY
from hpo.engine.resources import TrialResources, cluster_nodes, has_default_gpu, resolve_resources, this_machine
from hpo.script.generators import generator_states, restore_generators
from hpo.sweep.failures import WORKER_RETRIES
from hpo.tracking.own_runs import create_local_store_once
from hpo.user_code.captured_state import CapturedState

if TYPE_CHECKING:
    from hpo.script.script import Script

_WAIT_SECONDS = 0.25


@contextmanager
def started_workers(
    script: "Script", study: optuna.Study, func: Callable[..., Any], n_jobs: int, check_orders: Callable[[], None]
) -> Iterator["Workers | None"]:
    """None where the trials stay in this process: with no cluster, at most one GPU, and no `resources` asked for."""
    asked, nodes = script.settings.resources, this_machine()
    has_gpus = has_default_gpu(nodes) and nodes[0]["GPU"] > 1 and asked.gpus_per_trial != 0
    is_asked = asked.model_copy(update={"gpus_per_trial": asked.gpus_per_trial or "auto"}) != Resources()
    is_single = asked.max_concurrent == 1 and asked.gpus_per_trial in ("auto", 0) and asked.cpus_per_trial == "auto"
    if script.address is None and (is_single or not (has_gpus or is_asked)):
        yield None
        return
    if not ray.is_initialized():
        ray.init(configure_logging=False)
    try:
        objective = ray.put(_dumps(func, study))
    except Exception as error:
        script.reporter.warn(f"The objective cannot be sent to workers, so its trials run in this process: {error}")
        yield None
        return
    if asked.max_concurrent is None and n_jobs > 1:
        asked = asked.model_copy(update={"max_concurrent": n_jobs})
    if script.address is None:
        resources = resolve_resources(asked, list(cluster_nodes().values()), script.document)
    else:
        resources = wait_for_room(asked, script.document, lambda what: script.reporter.warn(f"Waiting for {what}"))
    workers = Workers(script, objective, resources, check_orders)
    try:
        yield workers
    finally:
        workers.close()


class Workers:
    def __init__(
        self, script: "Script", objective: Any, resources: TrialResources, check_orders: Callable[[], None]
    ) -> None:
        """`check_orders` raises in the thread of a trial that is to end."""
        nodes = list(cluster_nodes().values())
        self.count, self._check_orders, self._warn = resources.workers(nodes), check_orders, script.reporter.warn
        script.reporter.note(f"Trials: {resources.describe(nodes)}")
        script.reporter.note("A worker lacks what the script has set inside its libraries, such as a default dtype.")
        if self.count > 1:
            script.reporter.note(
                "Trials overlap, so the sampler draws other values than it would for one at a time. "
                "--set resources.max_concurrent=1 keeps them in order."
            )
        cores = min(resources.cores_on(node) for node in nodes if resources.fits(node))
        variables = {"OMP_NUM_THREADS": f"{max(1, cores):.0f}"} | OWN_PRIORITY | script.variables_for_workers()
        variables |= {} if resources.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        options = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "runtime_env": {"env_vars": variables}}
        arguments = objective, os.fspath(Path.cwd()), script.modules, generator_states()
        self._start: Callable[[], Any] = lambda: ray.remote(_Worker).options(**options).remote(*arguments)
        self._idle: list[Any] = [self._start() for _ in range(self.count)]

    def run(self, trial: optuna.Trial) -> Any:
        """The objective's value. Any number of threads up to `count` may call this at once."""
        for retries_left in reversed(range(WORKER_RETRIES + 1)):
            worker = self._idle.pop(0) if self._idle else self._start()
            try:
                outcome, value, changed = self._serve(worker, trial)
            except BaseException as error:
                ray.kill(worker)
                if not (isinstance(error, ray.exceptions.RayActorError) and retries_left):
                    raise
                self._warn(f"The worker of trial {trial.number} died, and the trial starts again.")
                trial._cached_frozen_trial.intermediate_values = {}
                continue
            self._idle.append(worker)
            if changed:
                self._warn(
                    f"The objective changes {', '.join(changed)}, of which each worker has a copy, so the script will "
                    "not see that. Use trial.set_user_attr, or run in one process: --set resources.max_concurrent=1."
                )
            if outcome == "raised":
                raise value
            return value
        raise AssertionError

    def _serve(self, worker: Any, trial: optuna.Trial) -> tuple[str, Any, list[str]]:
        """Answers the worker's questions about the trial until the objective ends."""
        pending = worker.start.remote()
        while True:
            while not ray.wait([pending], timeout=_WAIT_SECONDS)[0]:
                self._check_orders()
            kind, *message = ray.get(pending)
            if kind != "asks":
                return kind, message[0], message[1]
            path, call = message
            try:
                value: Any = reduce(getattr, path, trial)
                value = value if call is None else value(*call[0], **call[1])
                stays_here = call is None and (callable(value) or isinstance(value, optuna.Study))
                answer = ("remote" if stays_here else "value"), None if stays_here else value
            except Exception as error:
                answer = "raised", error
            pending = worker.answer.remote(answer)

    def close(self) -> None:
        for worker in self._idle:
            ray.kill(worker)


_questions: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
_answers: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
_asking = threading.Lock()


class _Worker:
    """The objective runs in a thread, so that a method can return each of its questions."""

    def __init__(self, objective: bytes, folder: str, modules: set[str], generators: dict[str, Any]) -> None:
        with suppress(OSError):
            os.chdir(folder)
        self._objective = pickle.loads(objective)
        self._state = CapturedState({"the objective": self._objective}, modules)
        create_local_store_once()
        restore_generators(generators)

    def start(self) -> tuple[Any, ...]:
        threading.Thread(target=self._run, daemon=True).start()
        return _questions.get()

    def answer(self, answer: tuple[str, Any]) -> tuple[Any, ...]:
        _answers.put(answer)
        return _questions.get()

    def _run(self) -> None:
        try:
            outcome = "returned", _as_floats(self._objective(_StandIn(())))
        except BaseException as error:
            error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
            outcome = "raised", error
        self._state.update()
        _questions.put((*outcome, sorted(self._state.changed)))


class _StandIn:
    """The trial in the driver, or whatever this path of attributes leads to from it."""

    def __init__(self, path: tuple[str, ...]) -> None:
        self._path = path

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return {(): optuna.Trial, ("study",): optuna.Study}.get(self._path, _StandIn)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _ask((*self._path, name), None)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _ask(self._path, (arguments, keywords))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _stand_in, (self._path,)


def _stand_in(path: tuple[str, ...]) -> _StandIn:
    return _StandIn(path)


def _ask(path: tuple[str, ...], call: tuple[tuple[Any, ...], Mapping[str, Any]] | None) -> Any:
    with _asking:
        _questions.put(("asks", path, call))
        kind, value = _answers.get()
    if kind == "raised":
        raise value
    return _StandIn(path) if kind == "remote" else value


def _as_floats(value: Any) -> Any:
    """A tensor on a GPU must not travel. What is no number is left for Optuna to refuse."""
    with suppress(TypeError, ValueError):
        return [float(each) for each in value] if isinstance(value, list | tuple) else float(value)
    return value


def _dumps(func: Callable[..., Any], study: optuna.Study) -> bytes:
    """The objective with all that it has captured. If that includes the study, a stand-in takes its place."""

    class Pickler(CloudPickler):
        def reducer_override(self, value: Any) -> Any:
            return (_stand_in, (("study",),)) if value is study else super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(func)
    return file.getvalue()
