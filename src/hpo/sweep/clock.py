"""A sweep's running time, over all its runs, and the end of its time budget."""

import time
from collections.abc import Callable

from hpo.core.job import Deadline


class Clock:
    def __init__(self, budget: float | None, earlier_seconds: float, stopwatch: Callable[[], float]) -> None:
        """`earlier_seconds` is what earlier runs were charged. `stopwatch` gives the seconds since this one began."""
        self.budget, self._earlier_seconds, self.stopwatch = budget, earlier_seconds, stopwatch
        self.has_trained = False
        """Whether any trial has made progress in this run."""

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + self.stopwatch()

    @property
    def charged_seconds(self) -> float:
        """What the ledger records. A run that trains nothing, such as one that fails to start, costs nothing."""
        return self.seconds if self.has_trained else self._earlier_seconds

    @property
    def seconds_left(self) -> float | None:
        return None if self.budget is None else self.budget - self.seconds

    def deadline(self, test_seconds: float = 0.0) -> Deadline | None:
        if self.budget is None:
            return None
        return Deadline(time.time() + self.budget - self.seconds, self.budget, test_seconds)
