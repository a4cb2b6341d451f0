"""Follows the heartbeats of running jobs, and finds those that have stalled or have outlasted the time budget."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from hpo.config.settings import Settings
from hpo.core.formatting import duration
from hpo.core.job import Deadline, Heartbeat, Job, JobResult, JobStatus, Phase
from hpo.core.trial import Trial, TrialState
from hpo.storage.transfer import Heartbeats

_STALL_SECONDS, _SHORTEST_STALL_SECONDS = 600, 60
"""The default limit is a quarter of the time budget, kept between these two."""
_FIRST_REPORT_SECONDS, _REPORTS_OVERDUE = 3600, 10
"""A function gets this long for its first report, and then this many times its longest epoch."""
_LONGEST_POLL_SECONDS = 5
"""A longer gap between two polls means that the driver itself was suspended, which is no fault of a job's."""
_LATE_WITH_A_WINNER, _LATE_WITHOUT, _LATE_TEST = 0.15, 0.4, 0.75
"""When a job is killed, in fractions of the allowance. It gets longer if the sweep would have no result without it."""


@dataclass
class _Watched:
    heartbeat: Heartbeat
    silent_seconds: float = 0.0


class Watchdog:
    def __init__(self, settings: Settings) -> None:
        self.budget, self._is_function = settings.budget, settings.data is None
        self._is_command = settings.command is not None
        self._watched: dict[tuple[int, int], _Watched] = {}
        """The running jobs that a worker has begun. One that still waits for a worker cannot stall."""
        self._polled_at = time.monotonic()

    def update(self, jobs: Mapping[int, Job], heartbeats: Heartbeats) -> None:
        gap, self._polled_at = min(time.monotonic() - self._polled_at, _LONGEST_POLL_SECONDS), time.monotonic()
        for watched in self._watched.values():
            watched.silent_seconds += gap
        known = self._watched | {key: _Watched(heartbeat) for key, heartbeat in heartbeats.items()}
        self._watched = {key: known[key] for job in jobs.values() if (key := (job.trial, job.attempt)) in known}

    @property
    def heartbeats(self) -> dict[int, Heartbeat]:
        """The latest heartbeat of each running trial, by number."""
        return {trial: watched.heartbeat for (trial, _), watched in self._watched.items()}

    def overdue(self, job: Job, trial: Trial, *, has_winner: bool, workers: int) -> JobResult | None:
        """How the job ends, if its worker is to be killed now."""
        if trial.state is TrialState.STOPPED and not job.is_test:
            return JobResult(JobStatus.STOPPED)
        watched = self._watched.get((job.trial, job.attempt))
        if watched and watched.silent_seconds > (limit := self._stall_seconds(trial, watched.heartbeat)):
            where = f" at epoch {round(watched.heartbeat.epoch, 2):g}" if watched.heartbeat.epoch else ""
            return JobResult(
                JobStatus.STALLED,
                f"It made no progress for {duration(limit)} while {watched.heartbeat.phase}{where}. "
                "If it is only slow, raise budget.stall_timeout.",
            )
        silence = watched and watched.silent_seconds > _LONGEST_POLL_SECONDS
        # The only worker also has to test the winner, and replacing it takes longer than waiting for a live job.
        is_in_the_way = has_winner and (workers > 1 or self._is_function or bool(silence))
        deadline = job.under(self.budget.time).deadline
        if deadline is not None and time.time() >= _kill_at(job, deadline, is_in_the_way):
            detail = f"It had made no progress for {duration(watched.silent_seconds)}." if watched and silence else None
            return JobResult(JobStatus.OUT_OF_TIME, detail)
        return None

    def _stall_seconds(self, trial: Trial, heartbeat: Heartbeat) -> float:
        if self.budget.stall_timeout is not None:
            return self.budget.stall_timeout
        limit = float(_STALL_SECONDS)
        if self.budget.time is not None and heartbeat.phase is not Phase.COMPILING:  # That sends no heartbeats.
            limit = min(limit, max(_SHORTEST_STALL_SECONDS, self.budget.time / 4))
        if not self._is_function:
            return limit
        # The user's code shows progress only by reporting, and only a function's `epochs` promises any reports.
        if self._is_command or "epochs" not in trial.config:
            return math.inf
        longest = max((result.seconds for result in trial.history), default=None)
        return _FIRST_REPORT_SECONDS if longest is None else max(limit, _REPORTS_OVERDUE * longest)


def _kill_at(job: Job, deadline: Deadline, is_in_the_way: bool) -> float:
    if job.is_test:
        return deadline.at + _LATE_TEST * deadline.allowance
    if is_in_the_way:
        return deadline.results_at + _LATE_WITH_A_WINNER * deadline.allowance
    return deadline.at + _LATE_WITHOUT * deadline.allowance
