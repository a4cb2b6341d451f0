"""Carries out an image sweep's jobs in a worker: trains or evaluates a trial, and saves its checkpoints."""

import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import replace

import safetensors.torch
import torch

from hpo.core.errors import StorageError
from hpo.core.job import CheckpointIO, Job, JobResult, JobStatus, Progress
from hpo.core.task import WorkerResources
from hpo.core.trial import SavedFile
from hpo.models.card import CARD_KEY
from hpo.models.weights import serialise
from hpo.vision.data.batch_loader import BatchLoader
from hpo.vision.model_factory import ModelFactory
from hpo.vision.network import count_parameters
from hpo.vision.training.device import set_up_device
from hpo.vision.training.evaluation import measure_cost
from hpo.vision.training.trainer import DivergedError, Trainer, free_memory

logger = logging.getLogger(__name__)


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
                self._train(job, int(job.until_epoch), trainer, checkpoints)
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

    def _train(self, job: Job, until_epoch: int, trainer: Trainer, checkpoints: CheckpointIO) -> None:
        card, device = self._factory.card(job.config), self._loader.device
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        metric, *costs = job.objectives
        measurements = {"num_parameters": count_parameters(trainer.network), **job.measurements}
        for name in (cost.name for cost in costs if cost.name not in measurements):
            measurements[name] = measure_cost(name, trainer.network, card, self._factory.assets, device)
        history = job.history
        if history and (saved := history[-1].state):
            trainer.restore(safetensors.torch.load(checkpoints.read(saved.name)))

        for epoch in range(len(history) + 1, until_epoch + 1):
            logger.info("trial %d epoch %d begun", job.trial, epoch)
            result = trainer.run_epoch(epoch)
            logger.info("trial %d epoch %d trained", job.trial, epoch)
            state, weights = (SavedFile(f"{kind}-{epoch:04d}.safetensors") for kind in ("state", "weights"))
            files = {state.name: serialise(trainer.state())}
            if is_best := metric.best_result([*history, result]) is result:
                files[weights.name] = serialise(trainer.network.state_dict(), {CARD_KEY: card.to_json()})
            # The previous epoch's checkpoint was being written while this epoch trained.
            history = (*checkpoints.finish_saving(), replace(result, state=state, weights=weights if is_best else None))
            checkpoints.begin_saving(Progress(history, measurements, device_name), files)
            if job.pause_at is not None and time.time() >= job.pause_at:
                break


def _evaluate(job: Job, trainer: Trainer, checkpoints: CheckpointIO) -> JobResult:
    weights = job.objectives[0].best_weights(job.history)
    assert weights is not None
    trainer.network.load_state_dict(safetensors.torch.load(checkpoints.read(weights.name)))
    # In fp32, as `predict` and an exported model run, so that they reproduce the score.
    return JobResult(JobStatus.DONE, test=trainer.evaluate("test", torch.float32, detailed=True))
