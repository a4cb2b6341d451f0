"""The thin pieces through which Tune takes its jobs from a dispatcher and reports back."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune import Callback
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from hpo.core.job import Job, JobResult, JobStatus
from hpo.engine.checkpoint_actor import start_checkpoint_actor
from hpo.engine.resources import TrialResources, cluster_nodes
from hpo.engine.worker import Worker, WorkerContext
from hpo.models.card import ModelAssets
from hpo.vision.data.image_set import ImageSet

_RECOUNT_SECONDS = 1.0


class Dispatcher(Protocol):
    def next_job(self, workers: int) -> Job | None:
        """None means "not now" while jobs are out, and "finished" when none is."""

    def job_ended(self, job: Job, outcome: JobResult) -> None: ...

    def poll(self) -> None:
        """Called several times a second. Whatever it raises ends the run."""


class NoMoreJobs(BaseException):
    """Leaves Tune without its closing snapshot and analysis, which take seconds for a thousand jobs."""


class _NotPickled:
    """Tune snapshots its searcher, scheduler and callbacks. Nothing restores them, so they are saved empty."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class JobSearcher(_NotPickled, Searcher):
    """Hands out a job only when a worker is free, so that each is decided on the latest results."""

    def __init__(self, dispatcher: Dispatcher, count_workers: Callable[[], int]) -> None:
        super().__init__()
        self.dispatcher = dispatcher
        self.jobs: dict[str, Job] = {}
        self._count_workers = count_workers
        self._workers, self._counted_at = 0, -_RECOUNT_SECONDS

    def suggest(self, trial_id: str) -> Any:
        if time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:  # Nodes come and go.
            self._workers, self._counted_at = max(1, self._count_workers()), time.monotonic()
        if len(self.jobs) >= self._workers:
            return None
        if job := self.dispatcher.next_job(self._workers):
            self.jobs[trial_id] = job
            return {"job": job}
        if not self.jobs:
            raise NoMoreJobs
        return None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Only a callback is told what the error was, so `Reporter` handles both endings."""

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the state."""


class JobCallback(_NotPickled, Callback):
    def __init__(self, searcher: JobSearcher, checkpoint_actor: Any) -> None:
        self._jobs, self._dispatcher, self._checkpoint_actor = searcher.jobs, searcher.dispatcher, checkpoint_actor
        self._ended: list[tuple[str, JobResult]] = []

    def on_trial_result(self, iteration: int, trials: Any, trial: TuneTrial, result: Any, **info: Any) -> None:
        self._ended.append((trial.trial_id, result["outcome"]))

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._ended.append((trial.trial_id, JobResult(JobStatus.WORKER_DIED, str(trial.get_error()))))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        # The dispatcher is called from here because Tune would wrap what it raises in the hooks above.
        while self._ended:
            trial_id, outcome = self._ended.pop(0)
            if job := self._jobs.pop(trial_id, None):
                if outcome.ending is JobStatus.WORKER_DIED:
                    ray.get(self._checkpoint_actor.supersede.remote(job.trial, job.attempt))
                self._dispatcher.job_ended(job, outcome)
        self._dispatcher.poll()


class ActorReuseScheduler(_NotPickled, FIFOScheduler):
    """Lets a starting actor start.

    The stock scheduler hands the oldest waiting job to whichever actor comes free, and discards the
    actor that was starting for it. When jobs are shorter than a start, that GPU never gets to work.
    """

    _actors: Any = None

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        self._actors = tune_controller._tune_controller._actor_manager

    def kill_actors(self) -> None:
        """Tune leaves them training when it is interrupted, and a Ray that is not ours lives on."""
        if self._actors is not None:
            self._actors.cleanup()


def run_jobs(
    dispatcher: Dispatcher,
    images: ImageSet,
    assets: ModelAssets,
    trial_resources: TrialResources,
    *,
    folder: Path,
    scratch: Path,
) -> None:
    checkpoint_actor = start_checkpoint_actor(folder)
    searcher = JobSearcher(dispatcher, lambda: trial_resources.workers(cluster_nodes()))
    scheduler = ActorReuseScheduler()  # type: ignore[no-untyped-call]
    worker = tune.with_parameters(
        Worker, context=WorkerContext(images, assets, checkpoint_actor, trial_resources.cpus, trial_resources.gpus)
    )
    tuner = tune.Tuner(
        tune.with_resources(worker, {"CPU": trial_resources.cpus, "GPU": trial_resources.gpus}),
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
            callbacks=[JobCallback(searcher, checkpoint_actor)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        tuner.fit()
    except NoMoreJobs:
        pass
    finally:
        ray.kill(checkpoint_actor)  # Nothing may reach the folder once the driver has stopped watching it.
        scheduler.kill_actors()
