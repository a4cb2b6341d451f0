"""Each of the policy's rules, in a situation where it changes the plan."""

import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hpo.core.job import Deadline, Job
from hpo.core.metric import Metric
from hpo.core.trial import Result, Timings
from hpo.training.planner import Planner, Policy, Workload

pytestmark = pytest.mark.usefixtures("clock")
SIZES = {"train": 10_000, "val": 500, "test": 1_000}


def result(seconds, accuracy=0.5, validation_seconds=0.0):
    metrics = {"val_accuracy": accuracy}
    return Result(1, metrics, seconds + validation_seconds, 0, validation_seconds=validation_seconds)


def planner(steps, *, left=None, per_image=0.004, frozen_per_image=0.0, work=None, policy=None, **job):
    """After steps of 100 images that took so many seconds each, with `left` seconds of a budget of 300."""
    deadline = None if left is None else Deadline(time.time() + left, 300)
    usual = Job(0, 1, {"epochs": "auto"}, 0, (Metric("val_accuracy", maximize=True),), (), 1000, deadline=deadline)
    frozen = SimpleNamespace(frozen_seconds=frozen_per_image, estimate_frozen_seconds=lambda _, n: n * frozen_per_image)
    workload = replace(Workload(SIZES, 100, (), 0, lambda split: per_image, frozen), **work or {})
    made = Planner(replace(usual, **job), workload, Policy(**policy or {}))
    for step, seconds in enumerate(steps, 1):
        made.record_step(step, seconds, 0)
    return made


def test_it_imports_no_torch():
    code = "import sys, hpo.training.planner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def first_stop(step_seconds, **situation):
    """The number of steps after which a first job stops."""
    return next(steps for steps in range(1, 1000) if planner([step_seconds] * steps, **situation).must_stop())


def test_a_first_job_overruns_for_a_useful_number_of_steps_but_not_without_limit():
    quick, slow, very_slow = (first_stop(seconds, until_seconds=1, per_image=0) for seconds in (0.01, 0.3, 2))
    assert quick * 0.01 == pytest.approx(1, abs=0.02)
    assert slow * 0.3 > 2 and very_slow < slow


def test_no_time_goes_into_validating_the_first_few_steps():
    """The first rung is a few seconds in."""
    assert not planner([1] * 4, per_image=0).is_result_due() and planner([1] * 30, per_image=0).is_result_due()


@pytest.mark.parametrize(("steps", "stops"), [(31, False), (32, True)])
def test_a_probe_with_many_classes_goes_on_to_its_first_milestone(steps, stops):
    assert (
        planner([0.1] * steps, until_seconds=1, left=2, per_image=0, work={"milestones": (32, 64, 100)}).must_stop()
        == stops
    )


@pytest.mark.parametrize(
    ("left", "to_beat", "stops"),
    [(40, None, False), (25, None, True), (110, result(1), True), (210, result(1), False)],
)
def test_a_probe_is_finished_in_one_job_if_the_time_allows(left, to_beat, stops):
    """It needs 90 s more."""
    made = planner(
        [1] * 10,
        left=left,
        per_image=0,
        until_seconds=4,
        result_to_beat=to_beat,
        work={"milestones": (5, 100)},
    )
    assert made.must_stop() == stops


def test_a_probe_keeps_time_for_a_fit_that_grows_with_its_images_also_in_a_later_job():
    earlier = {"history": (replace(result(10), epoch=0.25),), "timings": Timings(validation=3)}
    made = planner([1] * 100, per_image=0, work={"milestones": (25, 100)}, **earlier)
    assert made.timings().validation == pytest.approx(17, abs=0.1)


@pytest.mark.parametrize(
    ("seconds", "left", "is_due"), [(20, 900, False), (110, 900, True), (110, 90, False)], ids=["soon", "due", "late"]
)
def test_a_slow_validation_needs_ten_times_its_seconds_of_training_before_and_after(seconds, left, is_due):
    made = planner([], left=left, until_seconds=32, history=(result(16),), per_image=0.02)
    for step in range(seconds):
        made.record_step(20 + step, 1, 0)
    assert made.is_result_due() == made.must_stop() == is_due


@pytest.mark.parametrize("validation_seconds", [10, 40])
def test_a_first_job_trains_for_longer_than_its_validation_takes(validation_seconds):
    assert first_stop(1, until_seconds=4, per_image=validation_seconds / SIZES["val"]) > validation_seconds


def test_validation_and_the_test_each_get_their_own_measured_time():
    """In fp32, an image takes five times as long as in bf16 on some CPUs, and longer still on a GPU."""
    timings = planner([1], work={"seconds_per_image": {"val": 0.01, "test": 0.05}.get}).timings()
    assert (timings.validation, timings.test) == pytest.approx((5, 55))


def test_the_learning_rate_falls_to_nothing_as_the_time_runs_out():
    """Of 200 s of training, so many are left."""
    factors = [planner([1] * (200 - left), left=left, per_image=0).cooldown() for left in (190, 140, 70, 1)]
    assert factors == sorted(factors, reverse=True) and 0.1 < factors[2] < 0.9
    assert (factors[0], factors[-1]) == pytest.approx((1, 0), abs=0.01)
    assert planner([1] * 199, left=1, config={"epochs": 3}).cooldown() == planner([1] * 199).cooldown() == 1


@pytest.mark.parametrize(
    ("left", "cost"),
    [(3, {"per_image": 0.004}), (5, {"work": {"trained_bytes": 10**8}}), (160, {"frozen_per_image": 0.11})],
    ids=["validation", "saving", "test of a backbone"],
)
def test_a_job_stops_in_time_for_what_must_follow(left, cost):
    assert planner([1] * 4, left=left, **{"per_image": 0} | cost).must_stop()
    assert not planner([1] * 4, left=left, per_image=0).must_stop()


def test_a_steps_time_ignores_a_slow_one_and_follows_a_machine_that_has_slowed_down():
    assert [planner(steps).timings().step for steps in ([9, 1, 1], [1] * 100 + [3] * 8)] == [1, 3]


@pytest.mark.parametrize("history", [(), (result(4),)], ids=["first job", "resumed"])
def test_a_backbones_slow_first_steps_do_not_end_its_job(history):
    situation = {"left": 30, "frozen_per_image": 1e-4, "history": history}
    assert not any(planner([40, 1, 1, 1][:steps], **situation).must_stop() for steps in (1, 4))
    assert planner([40], **situation, policy={"fewest_timed_steps": 0}).must_stop()


@pytest.mark.parametrize(
    ("left", "to_beat", "gives_up"), [(1, result(1), False), (0, result(1), True), (0, None, False)]
)
def test_a_first_result_may_be_a_little_late_and_the_sweeps_first_any_amount(left, to_beat, gives_up):
    made = planner([1], left=left, per_image=0.0035, result_to_beat=to_beat)
    assert made.is_too_late_for_a_first_result() == gives_up


def test_milestones_decide_the_results_and_the_last_completes_the_trial():
    made = [planner([100] * steps, work={"milestones": (2, 4, 5)}) for steps in range(1, 6)]
    assert [each.is_result_due() for each in made] == [False, True, False, True, True]
    assert [each.must_stop() and each.is_trial_done() for each in made] == [False] * 4 + [True]


def test_a_test_that_looks_for_other_shots_gets_time_for_that_up_to_a_limit():
    def reserved(per_image):
        plain, checking = (
            planner([1], left=200, per_image=per_image, work={"tests_for_shots": on}) for on in (False, True)
        )
        return checking.timings().test - plain.timings().test

    assert 0 < reserved(1e-4) < reserved(0.01) == pytest.approx(reserved(0.1))
