"""Carries out a job: trains or evaluates, saves checkpoints, and names how it ended."""

import logging
import time
import traceback
from typing import Any, Protocol

import safetensors.torch
import torch

from hpo.core.errors import StorageError
from hpo.core.job import CARD_KEY, Checkpoint, Job, JobResult, JobStatus, Progress
from hpo.core.metric import METRICS
from hpo.models.card import ModelAssets
from hpo.models.weights import serialise
from hpo.vision.data.batch_loader import BatchLoader
from hpo.vision.network import count_parameters
from hpo.vision.training.evaluation import measure_cost
from hpo.vision.training.trainer import DivergedError, Trainer, free_memory

logger = logging.getLogger(__name__)


class CheckpointIO(Protocol):
    """Where one job's checkpoints go. Any method may raise a StorageError."""

    def state(self, epoch: int) -> bytes: ...

    def weights(self, epoch: int) -> bytes: ...

    def begin_saving(self, checkpoint: Checkpoint) -> None: ...

    def finish_saving(self) -> None:
        """Waits for the write in flight, if there is one."""


def run_job(job: Job, loader: BatchLoader, assets: ModelAssets, checkpoints: CheckpointIO) -> JobResult:
    try:
        try:
            return (
                _evaluate(job, loader, assets, checkpoints)
                if job.until_epoch is None
                else _train(job, loader, assets, checkpoints)
            )
        finally:
            checkpoints.finish_saving()
    except DivergedError as error:
        outcome = JobResult(JobStatus.DIVERGED, str(error))
    except torch.OutOfMemoryError as error:
        outcome = JobResult(JobStatus.OUT_OF_MEMORY, str(error))
    except StorageError as error:
        outcome = JobResult(JobStatus.NOT_SAVED, str(error))
    except torch.AcceleratorError:
        raise  # The device is unusable for the rest of this process, so the worker must be replaced.
    except Exception:
        outcome = JobResult(JobStatus.FAILED, traceback.format_exc())
    return outcome


def _train(job: Job, loader: BatchLoader, assets: ModelAssets, checkpoints: CheckpointIO) -> JobResult:
    assert job.until_epoch is not None
    free_memory()
    trainer = Trainer(job.card, assets, loader, job.seed)
    device = torch.cuda.get_device_name(loader.device) if loader.device.type == "cuda" else "cpu"
    history = job.history
    costs: dict[str, Any] = {
        name: measure_cost(name, trainer.network, job.card, assets, loader.device) if known is None else known
        for name, known in job.costs.items()
    }
    if history:
        trainer.restore(safetensors.torch.load(checkpoints.state(len(history))))
    for epoch in range(len(history) + 1, job.until_epoch + 1):
        logger.info("trial %d epoch %d begun", job.trial, epoch)
        history += (trainer.run_epoch(epoch),)
        logger.info("trial %d epoch %d trained", job.trial, epoch)
        progress = Progress(history, count_parameters(trainer.network), device, **costs)
        state = serialise(trainer.state(), progress.to_header())
        is_best = METRICS[job.metric].best_epoch(history).epoch == epoch
        weights = serialise(trainer.network.state_dict(), {CARD_KEY: job.card.to_json()}) if is_best else None
        checkpoints.finish_saving()
        checkpoints.begin_saving(Checkpoint(epoch, state, weights))
        if job.deadline is not None and time.time() >= job.deadline:
            break
    return JobResult(JobStatus.DONE)


def _evaluate(job: Job, loader: BatchLoader, assets: ModelAssets, checkpoints: CheckpointIO) -> JobResult:
    free_memory()
    trainer = Trainer(job.card, assets, loader, job.seed)
    best = METRICS[job.metric].best_epoch(job.history)
    trainer.network.load_state_dict(safetensors.torch.load(checkpoints.weights(best.epoch)))
    # In fp32, as `predict` and an exported model run, so that they reproduce the score.
    return JobResult(JobStatus.DONE, test=trainer.evaluate("test", torch.float32, detailed=True))
