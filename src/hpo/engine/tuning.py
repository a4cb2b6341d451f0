"""Runs a dispatcher's jobs on a fresh Tuner until there are none left."""

from pathlib import Path

import ray
from ray import tune

from hpo.data.image_set import ImageSet
from hpo.domain.assets import Assets
from hpo.engine.adapter import Dispatcher, JobSearcher, NoMoreJobs, PatientScheduler, Reporter
from hpo.engine.depot import start_depot
from hpo.engine.resources import Allotment, cluster_nodes
from hpo.engine.worker import Kit, Worker


def run_jobs(
    dispatcher: Dispatcher, images: ImageSet, assets: Assets, allotment: Allotment, *, folder: Path, scratch: Path
) -> None:
    depot = start_depot(folder)
    searcher = JobSearcher(dispatcher, lambda: allotment.workers(cluster_nodes()))
    scheduler = PatientScheduler()  # type: ignore[no-untyped-call]
    worker = tune.with_parameters(Worker, kit=Kit(images, assets, depot, allotment.cpus, allotment.gpus))
    tuner = tune.Tuner(
        tune.with_resources(worker, {"CPU": allotment.cpus, "GPU": allotment.gpus}),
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
            callbacks=[Reporter(searcher, depot)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        tuner.fit()
    except NoMoreJobs:
        pass
    finally:
        ray.kill(depot)  # Nothing may reach the folder once the driver has stopped watching it.
        scheduler.kill_actors()
