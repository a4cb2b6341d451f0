"""Decides from measured timings when a training job validates, on how many images, and when it stops. No torch."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Protocol

from hpo.core.auto_epochs import has_plateaued, next_result_seconds, next_rung_seconds
from hpo.core.job import Deadline, Job
from hpo.core.trial import AUTO, Result, Timings


@dataclass(frozen=True)
class Policy:
    fewest_steps: int = 8
    longest_extension: float = 4
    """A trial's first job outlasts `until_seconds`, by up to this factor, to take `fewest_steps`. It does so
    for its first milestone too, since a linear probe that has not seen every class says little about its backbone."""
    longest_seconds_between_results: float = 300
    training_per_validation: float = 20
    """Between rungs, an `auto` trial must train this many times as long as a validation takes to get one."""
    fewest_validated_images: int = 500
    trained_per_validated_image: float = 8
    """The validation sample of an `auto` trial grows with its training, so that short rungs stay cheap."""
    cheap_validation_of_budget: float = 0.01
    """A sample that sets a record is followed by the other images, if that takes at most this part of the budget."""
    timed_steps: int = 15
    """A step's time is the median of so many recent ones, which leaves out a slow first one."""
    fewest_timed_steps: int = 4
    """A frozen backbone's first batches in a job are slow, and would make its validation and test seem not to fit."""
    evaluation_cost: float = 0.4
    """The time to evaluate an image over the time to train on it, until a validation has been timed."""
    fp32_cost: float = 2.5
    """The time of the test, which is run in fp32, over its time in 16 bits."""
    saved_bytes_per_second: float = 2e7
    """Counted in trained weights, of which a result saves up to five versions."""
    frozen_test_margin: float = 1.1
    """Testing a large backbone can take far longer than the allowance, so a small error in its estimate matters."""
    shot_check_seconds_per_image: float = 0.005
    shot_check_of_budget: float = 0.05
    """A test that looks for other shots needs that long for each of its images, and the features of all the others.
    At most this part of the budget is reserved for it."""
    tolerated_overrun_of_allowance: float = 0.1
    """A trial gives up its first result if validating it would make the sweep later than this."""


class FrozenCosts(Protocol):
    """The time of the part of a network whose output is cached, which is spent only once for each image."""

    frozen_seconds: float
    """The time so far that went into computing features, and into waiting for them."""

    def estimate_frozen_seconds(self, split: str, images: float) -> float:
        """The time that evaluating the first so many images of a split would take in that part."""


@dataclass(frozen=True)
class Workload:
    split_sizes: Mapping[str, int]
    steps_per_epoch: int
    milestones: Sequence[int]
    """The steps that call for a result, if the learner has any."""
    trained_bytes: int
    is_fp32: bool
    frozen: FrozenCosts
    tests_for_shots: bool = False


class Planner:
    """Is told of one job's steps and results, and answers what to do after each."""

    def __init__(self, job: Job, work: Workload, policy: Policy) -> None:
        self.job, self._work, self._policy = job, work, policy
        self._is_auto = job.config["epochs"] == AUTO
        self.history, self._step = job.history, 0
        self.seconds = 0.0
        """Training time since the last result."""
        self._earlier_seconds = sum(result.training_seconds for result in job.history)
        self._step_seconds: deque[float] = deque(maxlen=policy.timed_steps)
        """Seconds taken by recent steps, excluding time spent filling the feature cache."""
        self._last_frozen_seconds = self._fitting_seconds = self._seconds_per_validated_image = 0.0

    def record_step(self, step: int, seconds: float, frozen_seconds: float) -> None:
        self._step, self._last_frozen_seconds = step, frozen_seconds
        self.seconds += seconds
        self._step_seconds.append(seconds - frozen_seconds)

    def record_result(self, result: Result, fitting_seconds: float, frozen_seconds: float) -> None:
        validated = result.sample_size or max(1, self._work.split_sizes["val"])
        self._seconds_per_validated_image = (result.validation_seconds - frozen_seconds) / validated
        self.history, self.seconds, self._fitting_seconds = (*self.history, result), 0.0, fitting_seconds
        self._earlier_seconds = sum(each.training_seconds for each in self.history)

    def is_trial_done(self) -> bool:
        has_plateau = self._is_auto and has_plateaued(self.history, self.job.objectives[0])
        return has_plateau or self._step in self._work.milestones[-1:]

    def must_stop(self) -> bool:
        job, work, policy = self.job, self._work, self._policy
        assert job.until_epoch is not None
        if self._step / work.steps_per_epoch >= job.until_epoch or self._step in work.milestones[-1:]:
            return True
        if job.pause_at is not None and time.time() >= job.pause_at:
            return True
        if job.until_seconds is not None:
            is_too_early = self._step < max([policy.fewest_steps, *work.milestones[:1]])
            extension = policy.longest_extension if is_too_early else 1
            if self._earlier_seconds + self.seconds >= extension * job.until_seconds:
                return True
        if job.deadline is None:
            return False
        if work.frozen.frozen_seconds and len(self._step_seconds) < policy.fewest_timed_steps:
            return time.time() >= job.deadline.results_at
        # One more step must leave time to validate, and then to test whichever trial wins.
        timings = self.timings()
        return timings.step >= _spare_seconds(job.deadline, timings)

    def timings_if_too_late_to_start(self) -> Timings | None:
        """Once a job should give up before its first step, timings that show why. A sweep with no score never does."""
        deadline = self.job.deadline
        if deadline is None or self.job.result_to_beat is None or time.time() < deadline.results_at:
            return None
        return Timings(step=deadline.at - time.time() + deadline.allowance)

    def is_too_late_for_a_first_result(self) -> bool:
        """Whether validating this trial would take the time that is needed to test the sweep's winner."""
        deadline = self.job.deadline
        if self.history or deadline is None or self.job.result_to_beat is None:
            return False
        overrun = -_spare_seconds(deadline, self.timings())
        return overrun > self._policy.tolerated_overrun_of_allowance * deadline.allowance

    def is_result_due(self) -> bool:
        if not self._is_auto:
            return self._step % self._work.steps_per_epoch == 0
        if self._work.milestones:
            return self._step in self._work.milestones
        policy, earlier, total = self._policy, self._earlier_seconds, self._earlier_seconds + self.seconds
        is_too_early = self._step < policy.fewest_steps or total < next_result_seconds(earlier)
        if is_too_early and self.seconds < policy.longest_seconds_between_results:
            return False
        is_at_a_rung = total >= next_rung_seconds(earlier)
        return is_at_a_rung or self.seconds >= policy.training_per_validation * self.timings().validation

    def sample_size(self) -> float:
        """The number of images after which a validation may end."""
        policy, trained = self._policy, self._step / self._work.steps_per_epoch * self._work.split_sizes["train"]
        sample_size = max(policy.fewest_validated_images, trained / policy.trained_per_validated_image)
        return sample_size if self._is_auto else math.inf

    def deserves_full_validation(self, sample: Result, seconds_per_image: float) -> bool:
        """Whether a sample has set a record, which it may do by luck, and the budget allows for checking that."""
        rivals = [result for result in (*self.history, self.job.result_to_beat) if result is not None]
        is_record = all(self.job.objectives[0].compare(sample, rival) <= 0 for rival in rivals)
        return is_record and self._can_validate_in_full(seconds_per_image)

    def timings(self) -> Timings:
        work, policy, sizes = self._work, self._policy, self._work.split_sizes
        step = median_low(self._step_seconds)
        images_per_step = sizes["train"] / work.steps_per_epoch
        per_image = self._seconds_per_validated_image or policy.evaluation_cost * step / images_per_step
        validated = sizes["val"] if self._can_validate_in_full(per_image) else min(sizes["val"], self.sample_size())
        validation = self._fitting_seconds + self._validation_seconds(validated, per_image)
        validation += work.trained_bytes / policy.saved_bytes_per_second
        test = (1 if work.is_fp32 else policy.fp32_cost) * per_image * sizes["test"]
        test += policy.frozen_test_margin * work.frozen.estimate_frozen_seconds("test", sizes["test"])
        if work.tests_for_shots and self.job.deadline:
            checking = per_image * (sizes["train"] + sizes["val"]) + policy.shot_check_seconds_per_image * sizes["test"]
            test += min(checking, policy.shot_check_of_budget * self.job.deadline.budget_seconds)
        spare = self.job.deadline.test_allowance if self.job.deadline else 0
        return Timings(step + self._last_frozen_seconds, validation, max(0, test - spare))

    def _can_validate_in_full(self, seconds_per_image: float) -> bool:
        budget = math.inf if self.job.deadline is None else self.job.deadline.budget_seconds
        seconds = self._validation_seconds(self._work.split_sizes["val"], seconds_per_image)
        return seconds <= self._policy.cheap_validation_of_budget * budget

    def _validation_seconds(self, images: float, seconds_per_image: float) -> float:
        return images * seconds_per_image + self._work.frozen.estimate_frozen_seconds("val", images)


def _spare_seconds(deadline: Deadline, timings: Timings) -> float:
    """The time that is left after validating the trial now, and testing whichever trial then wins."""
    return min(deadline.results_at, deadline.at - timings.test) - timings.validation - time.time()
