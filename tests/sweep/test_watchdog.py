import pytest

from hpo.core.job import Heartbeat, Job, JobStatus, Phase
from hpo.core.trial import Trial
from hpo.sweep.clock import Clock
from hpo.sweep.plan import read_sweep
from hpo.sweep.watchdog import Watchdog
from tests.support.sweeps import script_sweep, small_sweep

TRAINING = {(0, 1): Heartbeat(Phase.TRAINING, 2.5)}


def ending(clock, budget, *, silent_from=0, has_winner=True, until_epoch=9, poll_seconds=1, workers=2):
    """When and how a job is ended, which sends heartbeats for `silent_from` seconds and then hangs."""
    settings = read_sweep(small_sweep(budget=budget), ())[1]
    deadline = Clock(settings.budget.time, 0, lambda: 0).deadline()
    job, watchdog = Job(0, 1, {}, 0, settings.objectives, (), until_epoch, deadline=deadline), Watchdog(settings)
    began = clock.seconds
    watchdog.update({0: job}, TRAINING)
    while (result := watchdog.overdue(job, Trial(0, {}, {}, 0), has_winner=has_winner, workers=workers)) is None:
        clock.seconds += poll_seconds
        watchdog.update({0: job}, TRAINING if clock.seconds - began < silent_from else {})
    return clock.seconds - began, result


@pytest.mark.parametrize(
    ("budget", "seconds"), [({"trials": 5}, 600), ({"time": "20m"}, 300), ({"trials": 5, "stall_timeout": "2h"}, 7200)]
)
def test_a_job_without_progress_is_stopped_after_the_limit(budget, seconds, clock):
    at, result = ending(clock, budget, silent_from=700)
    assert (at, result.status) == (pytest.approx(700 + seconds, abs=2), JobStatus.STALLED)
    assert "while training at epoch 2.5" in result.error
    assert "budget.stall_timeout" in result.error


@pytest.mark.parametrize(("config", "is_stopped"), [({}, False), ({"epochs": 9}, True)])
def test_a_silent_function_is_taken_for_hung_only_if_it_has_promised_reports(clock, config, is_stopped):
    settings = read_sweep(script_sweep("conditional"), ())[1]
    job, watchdog = Job(0, 1, config, 0, settings.objectives, (), 9), Watchdog(settings)
    watchdog.update({0: job}, {(0, 1): Heartbeat(Phase.STARTING)})
    for _ in range(2000):
        clock.seconds += 5
        watchdog.update({0: job}, {})
    assert bool(watchdog.overdue(job, Trial(0, config, config, 0), has_winner=True, workers=1)) == is_stopped


def test_a_job_may_compile_for_longer_than_a_short_budget_lets_it_stall(clock, monkeypatch):
    monkeypatch.setitem(TRAINING, (0, 1), Heartbeat(Phase.COMPILING))
    at, result = ending(clock, {"time": "20m"})
    assert at == pytest.approx(600, abs=2)
    assert "while compiling" in result.error


def test_a_suspended_driver_does_not_count_against_its_jobs(clock):
    at, _ = ending(clock, {"trials": 5}, poll_seconds=3600)
    assert at > 100 * 3600


def test_the_only_worker_is_given_longer_while_it_is_alive_since_it_has_to_test_the_winner(clock):
    alive, hung = (ending(clock, {"time": 120}, silent_from=moment, workers=1)[0] for moment in (999, 110))
    assert hung < 124 < alive < 128


def test_whatever_outlasts_the_budget_is_killed_within_the_allowance_and_the_test_last(clock):
    kinds = ({}, {"has_winner": False}, {"until_epoch": None})
    endings = [ending(clock, {"time": 120}, silent_from=110, **kind) for kind in kinds]
    assert {result.status for _, result in endings} == {JobStatus.OUT_OF_TIME}
    assert 120 < endings[0][0] < endings[1][0] < endings[2][0] < 135
