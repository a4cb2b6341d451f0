"""Carries out an image sweep's jobs in a worker: trains or evaluates a trial, and names any failure."""

import time
import traceback
from collections.abc import Callable
from functools import partial

import safetensors.torch
import torch

from hpo.core.errors import StorageError
from hpo.core.job import CheckpointIO, Heartbeat, Job, JobResult, JobStatus, Phase, Progress
from hpo.core.task import WorkerResources
from hpo.core.trial import Timings
from hpo.devices.backend_flags import true_fp32
from hpo.devices.check import device_name
from hpo.devices.setup import set_up_device
from hpo.host.memory import is_out_of_memory
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.network import count_parameters
from hpo.training.batch_loader import BatchLoader
from hpo.training.compilation import Compiler, NotCompiledError
from hpo.training.evaluation import measure_cost
from hpo.training.fine_tuning import create_trainer
from hpo.training.out_of_memory import free_memory
from hpo.training.trainer import DivergedError, Trainer
from hpo.training.training_job import TrainingJob
from hpo.vision.model_factory import ModelFactory

_SECONDS_TO_COMPILE = 300
"""With less of the time budget left, nothing more is compiled."""


class VisionRunner:
    def __init__(
        self,
        factory: ModelFactory,
        resources: WorkerResources,
        is_local: bool,
        *,
        compiles: bool = False,
        checkpoint_interval: float = 0,
    ) -> None:
        """`is_local` says that all of the sweep's workers are on this machine."""
        self._compiler, self._checkpoint_interval = Compiler() if compiles else None, checkpoint_interval
        self._factory, self._is_local, self._threads = factory, is_local, max(1, int(resources.cpus))
        device = set_up_device(resources.cpus, resources.gpus)
        self._loader = BatchLoader(factory.images, device, resources.gpus or 1.0)

    def run(self, job: Job, checkpoints: CheckpointIO, should_continue: Callable[[], bool]) -> JobResult:
        try:
            try:
                free_memory()
                torch.set_num_threads(self._threads * (1 + self._is_local * job.idle_workers))
                factory = self._factory
                if job.earlier_code is not None:
                    factory = factory.with_code(job.config["model"], job.earlier_code)
                trainer = create_trainer(factory.card(job.config), factory.assets, self._loader, job.seed)
                if job.until_epoch is None:
                    with true_fp32():
                        return _evaluate(job, trainer, checkpoints)
                warning = self._compile(job, trainer, checkpoints)
                timings = self._train(job, trainer, factory.assets, checkpoints)
                return JobResult(JobStatus.DONE, timings=timings, warning=warning)
            finally:
                checkpoints.finish_saving()
        except DivergedError as error:
            return JobResult(JobStatus.DIVERGED, str(error))
        except StorageError as error:
            return JobResult(JobStatus.NOT_SAVED, str(error))
        except torch.AcceleratorError:
            raise  # The device is unusable for the rest of this process, so the worker must be replaced.
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                return JobResult(JobStatus.OUT_OF_MEMORY, str(error) or "The machine has run out of memory.")
            return JobResult(JobStatus.FAILED, traceback.format_exc())

    def _compile(self, job: Job, trainer: Trainer, checkpoints: CheckpointIO) -> str | None:
        """Returns a warning if `compile` is set and the job has to do without."""
        if self._compiler is None:
            return None
        checkpoints.heartbeat(lambda: Heartbeat(Phase.COMPILING))
        is_late = job.deadline is not None and job.deadline.results_at - time.time() < _SECONDS_TO_COMPILE
        try:
            trainer.compile(partial(self._compiler.compile, job.config["model"], reuse_only=is_late))
        except NotCompiledError as error:
            return f"{job.config['model']} is trained without `compile`. {error}"
        return None

    def _train(self, job: Job, trainer: Trainer, assets: ModelAssets, checkpoints: CheckpointIO) -> Timings | None:
        card, device = trainer.card, self._loader.device
        measurements = {"num_parameters": count_parameters(trainer.network), **job.measurements}
        for name in (cost.name for cost in job.objectives[1:] if cost.name not in measurements):
            measurements[name] = measure_cost(name, trainer.network, card, assets, device)
        progress = Progress(job.history, measurements, device_name(device))
        return TrainingJob(job, trainer, checkpoints, progress, self._checkpoint_interval).run()


def _evaluate(job: Job, trainer: Trainer, checkpoints: CheckpointIO) -> JobResult:
    weights = job.objectives[0].best_weights(job.history)
    assert weights is not None
    content = checkpoints.read(weights.name)
    trainer.load_weights(safetensors.torch.load(content))
    trainer.card = ModelCard.in_weights(content)  # It has the thresholds that were chosen with these weights.

    def is_out_of_time(images: int, score: object) -> bool:
        checkpoints.heartbeat(lambda: Heartbeat(Phase.TESTING))
        return job.deadline is not None and time.time() >= job.deadline.test_cut_at

    # In fp32, as `predict` and an exported model run, so that they reproduce the score.
    test = trainer.evaluate(
        "test", torch.float32, detailed=True, is_enough=is_out_of_time, shuffle=job.deadline is not None
    )
    return JobResult(JobStatus.DONE, test=test)
