"""The share of the training thread's time that checkpoints of 200 MB take, when an epoch takes 2 s.

python -m experiments.speed.checkpointing FOLDER [--device cuda] [--without-ray]

Runs a worker's real job, with a stand-in for the steps, and compares its epochs with those of a job that saves almost
nothing. With --without-ray, the files are written by this process, and none of Ray, Optuna and MLflow is needed.
"""

import argparse
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hpo.config.datasets import SAMPLE
from hpo.core.hyperparameter import defaults_of
from hpo.core.job import Job, JobStatus
from hpo.core.metric import Metric
from hpo.core.task import WorkerResources
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.models.card import ModelAssets
from hpo.storage.checkpoints import Checkpoints
from hpo.storage.transfer import CheckpointActor, CheckpointClient
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.user_code.source_code import SourceCode
from hpo.vision.model_factory import ModelFactory
from hpo.vision.runner import VisionRunner

MODEL, METRIC = "experiments.speed.stand_in:build", Metric("val_loss", maximize=False)
EPOCHS, STEPS, STEP_SECONDS, MEGABYTES = 14, 85, 0.021, 200


def time_epochs(runner: VisionRunner, submit: Callable, trial: int, settings: dict) -> np.ndarray:
    """The seconds from each result to the next, and those of them that were neither training nor validation."""
    # The learning rate is so low that each result is the best.
    config = defaults_of(TRAINING | OPTIMIZERS["adamw"]) | {"model": MODEL, "epochs": EPOCHS, "lr": 1e-4} | settings
    job = Job(trial, 1, config | {"step_seconds": STEP_SECONDS}, 0, (METRIC,), (), EPOCHS)
    result = runner.run(job, client := CheckpointClient(submit, job), lambda: True)
    assert result.status is JobStatus.DONE, result.error
    history = client.finish_saving()
    assert all(each.state and each.weights for each in history)
    epochs = np.diff([each.finished_at for each in history])
    return np.column_stack([epochs, epochs - [each.seconds for each in history[1:]]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="on the disk to be measured, with 3 GB free")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--without-ray", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        checkpoints = Checkpoints(folder, SimpleNamespace(uuid="benchmark", metric=METRIC))
        if options.without_ray:
            actor, pool = CheckpointActor(checkpoints), ThreadPoolExecutor(2)
            submit = lambda *arguments: pool.submit(actor.call, *arguments)  # noqa: E731
        else:
            import ray

            from hpo.engine.cluster import private_ray

            stack.enter_context(private_ray(Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))))
            actor = ray.remote(CheckpointActor).options(max_concurrency=8).remote(checkpoints)
            submit = lambda *arguments: actor.call.remote(*arguments).future()  # noqa: E731
        images = load(Source(dataset=SAMPLE))
        factory = ModelFactory(images, ModelAssets({MODEL: SourceCode({})}))
        runner = VisionRunner(factory, WorkerResources(1, options.device == "cuda", folder), is_local=True)
        batch_size = round(len(images.splits["train"]) / STEPS)
        # The network is saved twice at each result: as the best weights, and in the state.
        bare, loaded = (
            time_epochs(runner, submit, trial, {"batch_size": batch_size, "megabytes": megabytes // 2})
            for trial, megabytes in enumerate((0, MEGABYTES))
        )
    (epoch, saving), bare_epoch = loaded[1:].mean(axis=0), bare[:, 0].mean()
    print(f"The training thread spends {saving:.3f} s on each checkpoint, or {saving / epoch:.1%} of its time.")
    print(f"A job's first, which allocates the memory, takes {loaded[0, 1]:.3f} s.")
    print(
        f"An epoch takes {epoch:.3f} s in place of {bare_epoch:.3f} s, so {1 - bare_epoch / epoch:.1%} is lost in all."
    )


if __name__ == "__main__":
    main()
