"""Carries out an image sweep's jobs in a worker: trains or evaluates a trial, and names any failure."""

import time
import traceback
from collections.abc import Callable

import safetensors.torch
import torch

from hpo.core.errors import StorageError
from hpo.core.job import CheckpointIO, Heartbeat, Job, JobResult, JobStatus, Phase, Progress
from hpo.core.task import WorkerResources
from hpo.vision.data.batch_loader import BatchLoader
from hpo.vision.model_factory import ModelFactory
from hpo.vision.network import count_parameters
from hpo.vision.training.device import set_up_device
from hpo.vision.training.evaluation import measure_cost
from hpo.vision.training.trainer import DivergedError, Trainer, free_memory
from hpo.vision.training.training_job import TrainingJob


class VisionRunner:
    def __init__(self, factory: ModelFactory, resources: WorkerResources) -> None:
        self._factory = factory
        device = set_up_device(resources.cpus, resources.gpus)
        self._loader = BatchLoader(factory.images, device, resources.gpus or 1.0)

    def run(self, job: Job, checkpoints: CheckpointIO, should_continue: Callable[[], bool]) -> JobResult:
        try:
            try:
                free_memory()
                trainer = Trainer(self._factory.card(job.config), self._factory.assets, self._loader, job.seed)
                if job.until_epoch is None:
                    return _evaluate(job, trainer, checkpoints)
                self._train(job, trainer, checkpoints)
                return JobResult(JobStatus.DONE)
            finally:
                checkpoints.finish_saving()
        except DivergedError as error:
            return JobResult(JobStatus.DIVERGED, str(error))
        except torch.OutOfMemoryError as error:
            return JobResult(JobStatus.OUT_OF_MEMORY, str(error))
        except StorageError as error:
            return JobResult(JobStatus.NOT_SAVED, str(error))
        except torch.AcceleratorError:
            raise  # The device is unusable for the rest of this process, so the worker must be replaced.
        except Exception:
            return JobResult(JobStatus.FAILED, traceback.format_exc())

    def _train(self, job: Job, trainer: Trainer, checkpoints: CheckpointIO) -> None:
        card, device = self._factory.card(job.config), self._loader.device
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        measurements = {"num_parameters": count_parameters(trainer.network), **job.measurements}
        for name in (cost.name for cost in job.objectives[1:] if cost.name not in measurements):
            measurements[name] = measure_cost(name, trainer.network, card, self._factory.assets, device)
        TrainingJob(job, trainer, card, checkpoints, Progress(job.history, measurements, device_name)).run()


def _evaluate(job: Job, trainer: Trainer, checkpoints: CheckpointIO) -> JobResult:
    weights = job.objectives[0].best_weights(job.history)
    assert weights is not None
    trainer.network.load_state_dict(safetensors.torch.load(checkpoints.read(weights.name)))

    def is_out_of_time(images: int, score: object) -> bool:
        checkpoints.heartbeat(lambda: Heartbeat(Phase.TESTING))
        return job.deadline is not None and time.time() >= job.deadline.test_cut_at

    # In fp32, as `predict` and an exported model run, so that they reproduce the score.
    test = trainer.evaluate(
        "test", torch.float32, detailed=True, is_enough=is_out_of_time, shuffle=job.deadline is not None
    )
    return JobResult(JobStatus.DONE, test=test)
