"""Carries out a job: trains or evaluates, saves checkpoints, and names how it ended."""

import logging
import time
import traceback
from typing import Any, Protocol

import safetensors.torch
import torch

from hpo.data.feed import Feed
from hpo.domain.assets import Assets
from hpo.domain.checkpoint import CARD_KEY, Checkpoint, Progress
from hpo.domain.errors import StorageError
from hpo.domain.job import Ending, Job, Outcome
from hpo.domain.metric import METRICS
from hpo.models.network import count_parameters
from hpo.models.weights import serialise
from hpo.training.costs import measure_cost
from hpo.training.trainer import DivergedError, Trainer, free_memory

logger = logging.getLogger(__name__)


class Shelf(Protocol):
    """Where one job's checkpoints go. Any method may raise a StorageError."""

    def state(self, epoch: int) -> bytes: ...

    def weights(self, epoch: int) -> bytes: ...

    def begin_saving(self, checkpoint: Checkpoint) -> None: ...

    def finish_saving(self) -> None:
        """Waits for the write in flight, if there is one."""


def run_job(job: Job, feed: Feed, assets: Assets, shelf: Shelf) -> Outcome:
    try:
        try:
            return _evaluate(job, feed, assets, shelf) if job.until_epoch is None else _train(job, feed, assets, shelf)
        finally:
            shelf.finish_saving()
    except DivergedError as error:
        outcome = Outcome(Ending.DIVERGED, str(error))
    except torch.OutOfMemoryError as error:
        outcome = Outcome(Ending.OUT_OF_MEMORY, str(error))
    except StorageError as error:
        outcome = Outcome(Ending.NOT_SAVED, str(error))
    except torch.AcceleratorError:
        raise  # The device is unusable for the rest of this process, so the worker must be replaced.
    except Exception:
        outcome = Outcome(Ending.FAILED, traceback.format_exc())
    return outcome


def _train(job: Job, feed: Feed, assets: Assets, shelf: Shelf) -> Outcome:
    assert job.until_epoch is not None
    free_memory()
    trainer = Trainer(job.card, assets, feed, job.seed)
    device = torch.cuda.get_device_name(feed.device) if feed.device.type == "cuda" else "cpu"
    history = job.history
    costs: dict[str, Any] = {
        name: measure_cost(name, trainer.network, job.card, assets, feed.device) if known is None else known
        for name, known in job.costs.items()
    }
    if history:
        trainer.restore(safetensors.torch.load(shelf.state(len(history))))
    for epoch in range(len(history) + 1, job.until_epoch + 1):
        logger.info("trial %d epoch %d begun", job.trial, epoch)
        history += (trainer.run_epoch(epoch),)
        logger.info("trial %d epoch %d trained", job.trial, epoch)
        progress = Progress(history, count_parameters(trainer.network), device, **costs)
        state = serialise(trainer.state(), progress.to_header())
        is_best = METRICS[job.metric].best_epoch(history).epoch == epoch
        weights = serialise(trainer.network.state_dict(), {CARD_KEY: job.card.to_json()}) if is_best else None
        shelf.finish_saving()
        shelf.begin_saving(Checkpoint(epoch, state, weights))
        if job.deadline is not None and time.time() >= job.deadline:
            break
    return Outcome(Ending.DONE)


def _evaluate(job: Job, feed: Feed, assets: Assets, shelf: Shelf) -> Outcome:
    free_memory()
    trainer = Trainer(job.card, assets, feed, job.seed)
    best = METRICS[job.metric].best_epoch(job.history)
    trainer.network.load_state_dict(safetensors.torch.load(shelf.weights(best.epoch)))
    # In fp32, as `predict` and an exported model run, so that they reproduce the score.
    return Outcome(Ending.DONE, test=trainer.evaluate("test", torch.float32, detailed=True))
