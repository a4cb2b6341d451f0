"""One training job: advances a learner, and validates and saves it whenever the planner says so."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import safetensors.torch
import torch

from hpo.core.job import CheckpointIO, Heartbeat, Job, Phase, Progress
from hpo.core.trial import MICRO_BATCH_SIZE, Timings
from hpo.models.card import CARD_KEY
from hpo.training.checkpoint_writer import CheckpointWriter
from hpo.training.evaluation import (
    IsEnough,
    Outputs,
    evaluation_seconds_per_image,
    validation_rows,
    with_cross_validation,
)
from hpo.training.finishing import finish_model
from hpo.training.learner import Learner, epochs_done, require_finite, validate
from hpo.training.planner import Planner, Policy, Workload

logger = logging.getLogger(__name__)


class TrainingJob:
    def __init__(
        self, job: Job, learner: Learner, checkpoints: CheckpointIO, progress: Progress, checkpoint_interval: float
    ) -> None:
        """`progress` has the job's history, with the measurements and the device that each save is to record."""
        self._job, self._learner, self._checkpoints, self._progress = job, learner, checkpoints, progress
        self._writer = CheckpointWriter(checkpoints, self._state, checkpoint_interval)
        model = learner.model
        model.heartbeat = lambda: checkpoints.heartbeat(self._heartbeat)
        timed = cache(partial(evaluation_seconds_per_image, model, learner.inputs))
        work = Workload(
            {name: len(rows) for name, rows in model.loader.images.splits.items()}
            | {"val": len(validation_rows(model, shuffle=False))},
            learner.steps_per_epoch,
            learner.milestones,
            trained_bytes=sum(weight.nbytes for weight in model.network.parameters() if weight.requires_grad),
            seconds_per_image=lambda split: timed(torch.float32 if split == "test" else model.dtype),
            frozen=learner.inputs,
            tests_for_shots=model.loader.images.tests_for_shots,
        )
        self._planner = Planner(job, work, Policy())

    def run(self) -> Timings | None:
        """Returns None once it has saved a result, or else the timings that show why there was no time for one."""
        try:
            return self._train()
        finally:
            self._writer.write()

    def _train(self) -> Timings | None:
        learner, planner = self._learner, self._planner
        self._restore()
        for _ in () if self._job.parent else learner.set_up():  # A head that is inherited is not fitted anew.
            learner.model.heartbeat()
            if timings := planner.timings_if_too_late_to_start():
                return timings
        began = time.perf_counter()
        while True:
            if learner.step % learner.steps_per_epoch == 0:
                self._log(epochs_done(learner) + 1, "begun")
            frozen_seconds = learner.inputs.frozen_seconds
            learner.advance(planner.cooldown())
            require_finite(learner, learner.recent_loss or 0)
            seconds = time.perf_counter() - began
            planner.record_step(learner.step, seconds, learner.inputs.frozen_seconds - frozen_seconds)
            learner.model.heartbeat()
            if self._job.clock_origin is not None:
                self._job = planner.job = self._job.under(self._checkpoints.budget_seconds())
            must_stop = planner.must_stop()
            began = time.perf_counter()  # The planner may have timed an evaluation, which is no part of a step.
            if must_stop and planner.is_too_late_for_a_first_result():
                return planner.timings()
            if must_stop or planner.is_result_due():
                self._save_result()
                if must_stop or planner.is_trial_done() or planner.must_stop():
                    return None
                self._writer.write_if_due()
                began = time.perf_counter()  # Validating and saving are no part of the next step's time.
            self._writer.write_if_due()

    def _state(self) -> dict[str, torch.Tensor]:
        return self._learner.state() | {"progress/seconds": torch.tensor(self._planner.seconds)}

    def _restore(self) -> None:
        last = self._job.history[-1] if self._job.history else None
        content = self._checkpoints.read_snapshot()
        if last is not None and last.state is not None:
            self._learner.step = round(last.epoch * self._learner.steps_per_epoch)
            content = content or self._checkpoints.read(last.state.name)
        if content is not None:
            state = safetensors.torch.load(content)
            self._learner.restore(state)
            self._planner.seconds = float(state.get("progress/seconds", 0))

    def _save_result(self) -> None:
        learner, model, planner, metric = self._learner, self._learner.model, self._planner, self._job.objectives[0]
        began, frozen_seconds, weights = time.perf_counter(), learner.inputs.frozen_seconds, None
        train_loss = require_finite(learner, learner.fit())
        fitted = time.perf_counter()
        speed = {"images_per_second": learner.images / (planner.seconds + fitted - began)}
        with learner.predicting():
            result, val = validate(learner, self._is_enough_validation(), self._job.deadline is not None)
            seconds = time.perf_counter() - fitted
            refit = learner.refit(val) if val else None
            if val and refit and refit.cross_validated:
                result = with_cross_validation(result, refit.cross_validated.score(), metric.name, len(val.rows))
            if model.micro_batch.size < model.config["batch_size"]:
                speed[MICRO_BATCH_SIZE] = model.micro_batch.size
            result = replace(result, metrics={"train_loss": train_loss, **result.metrics, **speed})
            if metric.best_result([*planner.history, result]) is result:
                tensors, card = finish_model(learner, val, refit)
                weights = self._writer.copy_weights(tensors, {CARD_KEY: card.to_json()})
        fitting_seconds = time.perf_counter() - began - seconds
        result = replace(result, seconds=planner.seconds + fitting_seconds + seconds, validation_seconds=seconds)
        self._log(result.epoch, "trained")
        planner.record_result(result, fitting_seconds, learner.inputs.frozen_seconds - frozen_seconds)
        progress = replace(self._progress, history=planner.history, done=planner.is_trial_done())
        self._writer.add_result(replace(progress, timings=planner.timings()), weights)

    def _is_enough_validation(self) -> IsEnough:
        """Ends a validation when time is up."""
        deadline, metric = self._job.deadline, self._job.objectives[0].name.removeprefix("val_")
        validating = replace(self._heartbeat(), phase=Phase.VALIDATING)

        def is_enough(images: int, outputs: Callable[[], Outputs]) -> bool:
            self._checkpoints.heartbeat(lambda: validating)
            is_late = deadline is not None and time.time() >= deadline.validation_cut_at
            return is_late and metric in outputs().score().metrics  # The AUC is not, until a second class turns up.

        return is_enough

    def _heartbeat(self) -> Heartbeat:
        learner, seconds = self._learner, self._planner.seconds
        if not (learner.images and seconds):
            return Heartbeat(Phase.TRAINING, epochs_done(learner))
        return Heartbeat(Phase.TRAINING, epochs_done(learner), learner.recent_loss, learner.images / seconds)

    def _log(self, epoch: float, event: str) -> None:
        logger.info("trial %d epoch %s %s", self._job.trial, epoch, event)
