"""One training job: takes steps until a limit is reached, and validates and saves on the way."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from statistics import median_low

import safetensors.torch
import torch

from hpo.core.auto_epochs import has_plateaued, next_result_seconds, next_rung_seconds
from hpo.core.job import CheckpointIO, Deadline, Heartbeat, Job, Phase, Progress
from hpo.core.trial import AUTO, Evaluation, Timings
from hpo.models.card import CARD_KEY
from hpo.training.checkpoint_writer import CheckpointWriter
from hpo.training.evaluation import IsEnough, validation_result
from hpo.training.trainer import Trainer

logger = logging.getLogger(__name__)

_FEWEST_STEPS, _LONGEST_EXTENSION = 8, 4
"""A trial's first job outlasts `until_seconds`, by up to this factor, to take this many steps. Fewer tell nothing."""
_LONGEST_SECONDS_BETWEEN_RESULTS, _TRAINING_PER_VALIDATION = 300, 20
"""Between rungs, an `auto` trial is validated at least every five minutes, unless that takes over 5% of its time."""
_FEWEST_VALIDATED_IMAGES, _TRAINED_PER_VALIDATED_IMAGE = 500, 8
"""The validation sample of an `auto` trial grows with its training, so that short rungs stay cheap."""
_CHEAP_VALIDATION_OF_BUDGET = 1 / 100
_TIMED_STEPS = 15
_FEWEST_TIMED_STEPS = 4
"""A frozen backbone's first batches are slow, and would make its validation and test seem not to fit."""
_EVALUATION_COST, _FP32_COST = 0.4, 2
"""The time to evaluate an image over the time to train on it, and a CPU's time in fp32 over that in 16 bits."""
_SAVED_COPIES_OF_WEIGHTS, _SAVED_BYTES_PER_SECOND = 5, 1e8
"""A result saves the best weights, the trained and the averaged ones, and the optimizer's two moments."""
_FROZEN_TEST_MARGIN = 1.1
"""Testing a large backbone can take far longer than the allowance, so a small error in its estimate would matter."""
_TOLERATED_OVERRUN_OF_ALLOWANCE = 0.1


class TrainingJob:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        checkpoints: CheckpointIO,
        progress: Progress,
        checkpoint_interval: float,
    ) -> None:
        """`progress` has the job's history, with the measurements and the device that each save is to record."""
        self._job, self._trainer, self._checkpoints = job, trainer, checkpoints
        self._progress = progress
        self._writer = CheckpointWriter(checkpoints, trainer.state, checkpoint_interval)
        self._metric = job.objectives[0]
        self._is_auto = job.config["epochs"] == AUTO
        self._split_sizes = {name: len(rows) for name, rows in trainer.loader.images.splits.items()}
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        """Without the time for filling the feature cache, as is the next attribute."""
        self._seconds_per_validated_image: float | None = None
        self._last_frozen_seconds = 0.0
        trained_bytes = sum(weight.nbytes for weight in trainer.network.parameters() if weight.requires_grad)
        self._saving_seconds = _SAVED_COPIES_OF_WEIGHTS * trained_bytes / _SAVED_BYTES_PER_SECOND
        self._seconds_at_last_result = sum(result.training_seconds for result in job.history)

    def run(self) -> Timings | None:
        """Returns None once it has saved a result, or else the timings that show why there was no time for one."""
        try:
            return self._train()
        finally:
            self._writer.write()

    def _train(self) -> Timings | None:
        trainer, checkpoints = self._trainer, self._checkpoints
        trainer.heartbeat = lambda: checkpoints.heartbeat(self._heartbeat)
        self._restore()
        for _ in trainer.set_up():
            trainer.heartbeat()
            if (deadline := self._deadline_to_give_up_at()) and time.time() >= deadline.results_at:
                return Timings(step=deadline.at - time.time() + deadline.allowance)
        while True:
            if trainer.step % trainer.steps_per_epoch == 0:
                self._log(trainer.epoch + 1, "begun")
            began, frozen_seconds = time.perf_counter(), trainer.frozen_seconds
            trainer.train_step()
            self._last_frozen_seconds = trainer.frozen_seconds - frozen_seconds
            self._step_seconds.append(time.perf_counter() - began - self._last_frozen_seconds)
            checkpoints.heartbeat(self._heartbeat)
            ends = self._has_reached_a_limit()
            if ends and self._is_too_late_for_a_first_result():
                return self._timings()
            if ends or self._is_result_due():
                self._save_result()
                if ends or self._progress.done or self._has_reached_a_limit():
                    return None
            self._writer.write_if_due()

    def _restore(self) -> None:
        last = self._job.history[-1] if self._job.history else None
        state = self._checkpoints.read_snapshot()
        if last is not None and last.state is not None:
            self._trainer.step = round(last.epoch * self._trainer.steps_per_epoch)
            state = state or self._checkpoints.read(last.state.name)
        if state is not None:
            self._trainer.restore(safetensors.torch.load(state))

    def _has_reached_a_limit(self) -> bool:
        job, trainer = self._job, self._trainer
        assert job.until_epoch is not None
        if trainer.epoch >= job.until_epoch or (job.pause_at is not None and time.time() >= job.pause_at):
            return True
        if self._has_passed_once():
            return True
        if job.until_seconds is not None:
            extension = _LONGEST_EXTENSION if trainer.step < _FEWEST_STEPS else 1
            if self._seconds_at_last_result + trainer.seconds >= extension * job.until_seconds:
                return True
        if job.deadline is None:
            return False
        if trainer.frozen_seconds and not self._progress.history and len(self._step_seconds) < _FEWEST_TIMED_STEPS:
            return time.time() >= job.deadline.results_at
        # One more step must leave time to validate, and then to test whichever trial wins.
        timings = self._timings()
        return timings.step >= _spare_seconds(job.deadline, timings)

    def _has_passed_once(self) -> bool:
        return self._trainer.single_pass and self._trainer.epoch >= 1

    def _deadline_to_give_up_at(self) -> Deadline | None:
        """None while the sweep has no score, since any result is then better than none."""
        return None if self._job.result_to_beat is None else self._job.deadline

    def _is_too_late_for_a_first_result(self) -> bool:
        """Whether validating this trial would take the time that is needed to test the sweep's winner."""
        if self._progress.history or (deadline := self._deadline_to_give_up_at()) is None:
            return False
        return -_spare_seconds(deadline, self._timings()) > _TOLERATED_OVERRUN_OF_ALLOWANCE * deadline.allowance

    def _is_result_due(self) -> bool:
        if not self._is_auto:
            return self._trainer.step % self._trainer.steps_per_epoch == 0
        if self._trainer.single_pass:
            return self._trainer.wants_a_result
        earlier, seconds = self._seconds_at_last_result, self._trainer.seconds
        is_wanted = earlier + seconds >= next_result_seconds(earlier) or seconds >= _LONGEST_SECONDS_BETWEEN_RESULTS
        is_at_a_rung = earlier + seconds >= next_rung_seconds(earlier)
        return is_wanted and (is_at_a_rung or seconds >= _TRAINING_PER_VALIDATION * self._timings().validation)

    def _save_result(self) -> None:
        trainer, history = self._trainer, self._progress.history
        weights, frozen_seconds = None, trainer.frozen_seconds
        with trainer.validation() as validate:
            result = validate(self._is_enough_validation(), self._job.deadline is not None, self._metric.name)
            if self._metric.best_result([*history, result]) is result:
                weights = self._writer.copy_weights(trainer.weights(), {CARD_KEY: trainer.card.to_json()})
        self._log(result.epoch, "trained")
        validated = result.metrics.get("val_images", self._split_sizes["val"])
        frozen_seconds = trainer.frozen_seconds - frozen_seconds
        self._seconds_per_validated_image = (result.validation_seconds - frozen_seconds) / max(1, validated)
        history = (*history, result)
        done = self._has_passed_once() or (self._is_auto and has_plateaued(history, self._metric))
        self._progress = replace(self._progress, history=history, done=done, timings=self._timings())
        self._seconds_at_last_result = sum(each.training_seconds for each in history)
        self._writer.add_result(self._progress, weights)

    def _is_enough_validation(self) -> IsEnough:
        """Ends a validation when time is up or, for an `auto` trial, after a sample.

        A sample that sets a record may do so by luck, so it is followed by the other images if the budget allows.
        """
        job, metric = self._job, self._metric
        rivals = [result for result in (*self._progress.history, job.result_to_beat) if result is not None]
        sample_size, began = self._sample_size(), time.perf_counter() - self._trainer.frozen_seconds
        validating = replace(self._heartbeat(), phase=Phase.VALIDATING)

        def is_enough(images: int, score: Callable[[], Evaluation]) -> bool:
            nonlocal sample_size
            self._checkpoints.heartbeat(lambda: validating)
            is_late = job.deadline is not None and time.time() >= job.deadline.validation_cut_at
            if not (is_late or images >= sample_size):
                return False
            sample = validation_result(score(), metric.name)
            if metric.name not in sample.metrics:  # As the AUC, until a second class has turned up.
                return False
            sample_size = math.inf
            is_record = all(metric.compare(sample, rival) <= 0 for rival in rivals)
            seconds = time.perf_counter() - self._trainer.frozen_seconds - began
            return is_late or not (is_record and self._can_validate_in_full(seconds / images))

        return is_enough

    def _sample_size(self) -> float:
        trained = self._trainer.epoch * self._split_sizes["train"]
        return max(_FEWEST_VALIDATED_IMAGES, trained / _TRAINED_PER_VALIDATED_IMAGE) if self._is_auto else math.inf

    def _can_validate_in_full(self, seconds_per_image: float) -> bool:
        budget = math.inf if self._job.deadline is None else self._job.deadline.budget_seconds
        return (
            self._validation_seconds(self._split_sizes["val"], seconds_per_image)
            <= _CHEAP_VALIDATION_OF_BUDGET * budget
        )

    def _validation_seconds(self, images: float, seconds_per_image: float) -> float:
        return images * seconds_per_image + self._trainer.estimate_frozen_seconds("val", images)

    def _timings(self) -> Timings:
        # The median leaves out a slow first step, which also allocates memory and chooses kernels.
        step = median_low(self._step_seconds)
        images_per_step = self._split_sizes["train"] / self._trainer.steps_per_epoch
        per_image = self._seconds_per_validated_image or _EVALUATION_COST * step / images_per_step
        fp32_cost = 1 if self._trainer.dtype == torch.float32 else _FP32_COST  # The test is run in fp32.
        sample_size = math.inf if self._can_validate_in_full(per_image) else self._sample_size()
        validated = min(self._split_sizes["val"], sample_size)
        test = fp32_cost * per_image * self._split_sizes["test"]
        test += _FROZEN_TEST_MARGIN * self._trainer.estimate_frozen_seconds("test", self._split_sizes["test"])
        validation = (
            self._saving_seconds + self._trainer.fitting_seconds + self._validation_seconds(validated, per_image)
        )
        spare = self._job.deadline.test_allowance if self._job.deadline else 0
        return Timings(step + self._last_frozen_seconds, validation, max(0, test - spare))

    def _heartbeat(self) -> Heartbeat:
        trainer = self._trainer
        if not trainer.images:
            return Heartbeat(Phase.TRAINING, trainer.epoch)
        return Heartbeat(Phase.TRAINING, trainer.epoch, trainer.recent_loss, trainer.images / trainer.seconds)

    def _log(self, epoch: float, event: str) -> None:
        logger.info("trial %d epoch %s %s", self._job.trial, epoch, event)


def _spare_seconds(deadline: Deadline, timings: Timings) -> float:
    """The time that is left after validating the trial now, and testing whichever trial then wins."""
    return min(deadline.results_at, deadline.at - timings.test) - timings.validation - time.time()
