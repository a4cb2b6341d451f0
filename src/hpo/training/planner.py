"""Decides from measured timings when a training job validates, cools down and stops. No torch."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Protocol

from hpo.core.auto_epochs import has_plateaued, next_result_seconds
from hpo.core.job import Deadline, Job
from hpo.core.trial import AUTO, Result, Timings


@dataclass(frozen=True)
class Policy:
    fewest_steps: int = 8
    longest_extension: float = 4
    """A trial's first job outlasts `until_seconds`, by up to this factor, to take `fewest_steps`. It does so
    for its first milestone too, since a linear probe that has not seen every class says little about its backbone."""
    training_per_validation: float = 10
    """An `auto` trial is validated only with this many times a validation's seconds of training before and after."""
    training_per_first_validation: float = 2
    """The same before the result that ends its first job, by which the scheduler decides whether to go on."""
    cooldown_fraction: float = 0.7
    """An `auto` trial's learning rate falls to 0 over this last part of the time that the budget leaves it."""
    first_probe_factor: float = 3
    """A sweep's first probe is not paused if it needs at most this many times the time that is left."""
    later_probe_factor: float = 0.5
    fitting_power: float = 1.25
    """The time to fit a probe's head grows with about this power of its images."""
    timed_steps: int = 15
    """A step's time is the median of so many recent ones, which leaves out a slow first one."""
    fewest_timed_steps: int = 4
    """A frozen backbone's first batches in a job are slow, and would make its validation and test seem not to fit."""
    saved_bytes_per_second: float = 2e7
    """Counted in trained weights, of which a result saves up to five versions."""
    test_margin: float = 1.1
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
    """Of the validation split, only the images that are validated on."""
    steps_per_epoch: int
    milestones: Sequence[int]
    """The steps that call for a result, if the learner has any."""
    trained_bytes: int
    seconds_per_image: Callable[[str], float]
    """The measured time to evaluate an image of a split, besides that of the frozen part."""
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
        self._last_frozen_seconds = self._seconds_per_validated_image = 0.0
        # A probe's validation images are cached by its second job, so what is left of a validation is the fit.
        self._fitting_seconds = job.timings.validation if work.milestones and job.history else 0.0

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
        if self._has_reached_its_rung():
            return True
        if job.deadline is None:
            return False
        if work.frozen.frozen_seconds and len(self._step_seconds) < policy.fewest_timed_steps:
            return time.time() >= job.deadline.results_at
        # One more step must leave time to validate, and then to test whichever trial wins.
        timings = self.timings()
        return timings.step >= _spare_seconds(job.deadline, timings)

    def _has_reached_its_rung(self) -> bool:
        job, milestones, policy = self.job, self._work.milestones, self._policy
        is_too_early = self._step < max([policy.fewest_steps, *milestones[:1]])
        extension, trained = policy.longest_extension if is_too_early else 1, self._earlier_seconds + self.seconds
        if job.until_seconds is None or trained < extension * job.until_seconds:
            return False
        if not self._is_auto:
            return True
        if milestones:
            factor = policy.first_probe_factor if job.result_to_beat is None else policy.later_probe_factor
            return trained * (milestones[-1] / self._step - 1) > factor * self._seconds_to_train()
        if not job.history:
            return trained >= policy.training_per_first_validation * self.timings().validation
        return self.seconds == 0 or self._is_worth_validating()

    def cooldown(self) -> float:
        """The factor on the next step's learning rate. Averaging alone lags far behind in a run of few steps."""
        if not self._is_auto or self.job.is_replica or self.job.deadline is None or not self._step_seconds:
            return 1.0
        left = max(self._seconds_to_train(), self._step_seconds[-1], 1e-9)
        return min(1.0, left / (self._policy.cooldown_fraction * (self._earlier_seconds + self.seconds + left)))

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
        is_time = self._earlier_seconds + self.seconds >= next_result_seconds(self._earlier_seconds)
        return is_time and self._step >= self._policy.fewest_steps and self._is_worth_validating()

    def _is_worth_validating(self) -> bool:
        shortest = self._policy.training_per_validation * self.timings().validation
        return min(self.seconds, self._seconds_to_train()) >= shortest

    def _seconds_to_train(self) -> float:
        return _spare_seconds(self.job.deadline, self.timings()) if self.job.deadline else math.inf

    def timings(self) -> Timings:
        work, policy, sizes = self._work, self._policy, self._work.split_sizes
        step = median_low(self._step_seconds)
        per_image = self._seconds_per_validated_image or work.seconds_per_image("val")
        growth = self._step / work.steps_per_epoch / self.history[-1].epoch if self.history and work.milestones else 1
        validation: float = self._fitting_seconds * growth**policy.fitting_power + per_image * sizes["val"]
        validation += work.frozen.estimate_frozen_seconds("val", sizes["val"])
        validation += work.trained_bytes / policy.saved_bytes_per_second
        test = work.seconds_per_image("test") * sizes["test"]
        test = policy.test_margin * (test + work.frozen.estimate_frozen_seconds("test", sizes["test"]))
        if work.tests_for_shots and self.job.deadline:
            checking = per_image * (sizes["train"] + sizes["val"]) + policy.shot_check_seconds_per_image * sizes["test"]
            test += min(checking, policy.shot_check_of_budget * self.job.deadline.budget_seconds)
        spare = self.job.deadline.test_allowance if self.job.deadline else 0
        return Timings(step + self._last_frozen_seconds, validation, max(0, test - spare))


def _spare_seconds(deadline: Deadline, timings: Timings) -> float:
    """The time that is left after validating the trial now, and testing whichever trial then wins."""
    return min(deadline.results_at, deadline.at - timings.test) - timings.validation - time.time()
