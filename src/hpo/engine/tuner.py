"""Runs a dispatcher's jobs on a fresh Tuner, with one Tune trial for each job."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune import Callback
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hpo.core.job import WORKER_DEATHS, Job, JobResult, JobStatus
from hpo.core.task import RunnerFactory
from hpo.engine.compat import actor_killer, actor_of, actors_kept_off, actors_started_with, error_of
from hpo.engine.crashes import explain_death
from hpo.engine.interface import OWN_PRIORITY, Dispatcher
from hpo.engine.nodes import RayCluster
from hpo.engine.worker import JOB, JOB_RESULT, Worker, WorkerContext
from hpo.host.cores import short_spin
from hpo.host.memory import count_oom_kills
from hpo.storage.checkpoints import Checkpoints
from hpo.storage.transfer import CheckpointActor, Heartbeats

_HEARTBEAT_POLL_SECONDS = 0.25
_WORKER_MAY_LINGER = (*WORKER_DEATHS, JobStatus.STALLED, JobStatus.OUT_OF_TIME, JobStatus.STOPPED)


def run_jobs(
    dispatcher: Dispatcher,
    runner_factory: RunnerFactory,
    checkpoints: Checkpoints,
    cluster: RayCluster,
    scratch: Path,
) -> None:
    checkpoint_actor, resources = _start_checkpoint_actor(checkpoints), cluster.resources
    searcher = JobSearcher(dispatcher, cluster)
    scheduler = ActorReuseScheduler(searcher)
    context = WorkerContext(runner_factory, checkpoint_actor, resources, cluster.required_paths, scratch)
    worker = tune.with_parameters(Worker, context=context)
    tuner = tune.Tuner(
        tune.with_resources(worker, {"CPU": resources.cpus, "GPU": resources.gpus}),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(scratch),
            verbose=0,
            progress_reporter=tune.CLIReporter(),  # In a notebook, the default would clear the cell's output.
            callbacks=[JobCallback(searcher, scheduler, checkpoint_actor, scratch)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        with actors_kept_off(cluster.excluded), actors_started_with(OWN_PRIORITY | short_spin()):
            tuner.fit()
    except NoMoreJobs:
        pass
    finally:
        ray.kill(checkpoint_actor)  # Nothing may reach the folder once the driver has stopped watching it.
        scheduler.kill_actors()


def _start_checkpoint_actor(checkpoints: Checkpoints) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": 8, "max_restarts": -1, "max_task_retries": 3}
    placed = ray.remote(CheckpointActor).options(
        scheduling_strategy=here, runtime_env={"env_vars": OWN_PRIORITY}, **options
    )
    return placed.remote(checkpoints)


class NoMoreJobs(BaseException):
    """Leaves Tune without its closing snapshot and analysis, which take seconds for a thousand jobs."""


class _NotPickled:
    """Tune snapshots its searcher, scheduler and callbacks. Nothing restores them, so they are saved empty."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class JobSearcher(_NotPickled, Searcher):
    """Hands out a job only when a worker is free, so that each is decided on the latest results."""

    def __init__(self, dispatcher: Dispatcher, cluster: RayCluster) -> None:
        super().__init__()
        self.dispatcher, self.cluster = dispatcher, cluster
        self.jobs: dict[str, Job] = {}
        """The running jobs, by the id of their Tune trial."""

    def suggest(self, trial_id: str) -> Any:
        workers = self.cluster.count_workers(busy=len(self.jobs))
        if len(self.jobs) >= workers:
            return None
        if job := self.dispatcher.next_job(workers):
            self.jobs[trial_id] = job
            return {JOB: job}
        if not self.jobs:
            raise NoMoreJobs
        return None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Tune tells only a callback what the error was, so `JobCallback` handles both success and failure."""

    def save(self, checkpoint_path: str) -> None:
        """There is nothing to save: the ledger holds all state."""


class ActorReuseScheduler(_NotPickled, FIFOScheduler):
    """Keeps every actor in use, and passes on the dispatcher's answer to a job that waits at a rung."""

    def __init__(self, searcher: JobSearcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._jobs, self._dispatcher = searcher.jobs, searcher.dispatcher
        self.kill_actors: Callable[[], None] = lambda: None
        """Tune leaves its actors training when it is interrupted, and a Ray that is not ours lives on."""
        self.error: Exception | None = None
        """What the dispatcher raised here. `JobCallback` raises it again, where Tune does not wrap it."""

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Chooses none, which lets a starting actor start.

        FIFOScheduler hands the oldest waiting job to whichever actor comes free, and discards the actor that was
        starting for it. When jobs are shorter than an actor's start, that GPU would never get to work.
        """
        self.kill_actors = actor_killer(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        """Always continues, so that a refused function ends within its own Tune trial, with its cleanup done."""
        job = self._jobs.get(trial.trial_id)  # One that was overdue is gone.
        try:
            if result[JOB_RESULT] is None and not (job and self._dispatcher.should_continue(job)):
                actor_of(trial).refuse.remote()  # Ray runs an actor's calls in order, so this precedes the next step.
        except Exception as error:
            self.error = error
        return self.CONTINUE


class JobCallback(_NotPickled, Callback):
    """Tells the dispatcher how each job is doing and how it ended, and kills the workers of overdue jobs."""

    def __init__(
        self, searcher: JobSearcher, scheduler: ActorReuseScheduler, checkpoint_actor: Any, scratch: Path
    ) -> None:
        self._jobs, self._dispatcher = searcher.jobs, searcher.dispatcher
        self._scheduler, self._checkpoint_actor = scheduler, checkpoint_actor
        self._cluster, self._scratch = searcher.cluster, scratch
        self._oom_kills_at_start: dict[str, int] = {}
        self._ended: list[tuple[str, JobResult]] = []
        self._heartbeats: Future[Heartbeats] | None = None
        self._asked_at = 0.0

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._oom_kills_at_start[trial.trial_id] = count_oom_kills()

    def on_trial_result(self, iteration: int, trials: Any, trial: TuneTrial, result: Any, **info: Any) -> None:
        if result[JOB_RESULT] is not None:
            self._ended.append((trial.trial_id, result[JOB_RESULT]))

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        if job := self._jobs.get(trial.trial_id):
            was_killed = count_oom_kills() > self._oom_kills_at_start.get(trial.trial_id, math.inf)
            death = explain_death(self._scratch, job, error_of(trial), system_killed_a_process=was_killed)
            self._ended.append((trial.trial_id, death))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        # The dispatcher is called from here because Tune would wrap what it raises in the hooks above.
        if self._scheduler.error is not None:
            raise self._scheduler.error
        self._report_ended_jobs()
        self._dispatcher.poll(self._new_heartbeats())
        for job, result in self._dispatcher.overdue_jobs():
            trial = next(trial for trial in reversed(trials) if self._jobs.get(trial.trial_id) is job)
            if (actor := actor_of(trial)) is not None:
                ray.kill(actor)
            self._ended.append((trial.trial_id, result))
        self._report_ended_jobs()

    def _report_ended_jobs(self) -> None:
        while self._ended:
            trial_id, result = self._ended.pop(0)
            self._oom_kills_at_start.pop(trial_id, None)
            if result.status is JobStatus.NODE_LACKS_DATA:
                self._cluster.exclude(str(result.node_id), str(result.error))
            if job := self._jobs.pop(trial_id, None):
                if result.status in _WORKER_MAY_LINGER:
                    ray.get(self._checkpoint_actor.call.remote("supersede", job.trial, job.attempt))
                self._dispatcher.job_ended(job, result)

    def _new_heartbeats(self) -> Heartbeats:
        """Never waits, since the checkpoint actor may be starting or busy."""
        heartbeats: Heartbeats = {}
        if self._heartbeats is not None and self._heartbeats.done():
            heartbeats, self._heartbeats = self._heartbeats.result(), None
        if self._heartbeats is None and time.monotonic() - self._asked_at >= _HEARTBEAT_POLL_SECONDS:
            self._heartbeats = self._checkpoint_actor.call.remote("take_heartbeats").future()
            self._asked_at = time.monotonic()
        return heartbeats
