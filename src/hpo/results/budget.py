"""How much of its budget a sweep has used, and how much is left."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpo.core.formatting import duration
from hpo.core.trial import Trial
from hpo.storage.records import SweepRecord


@dataclass(frozen=True)
class BudgetUse:
    """What is left is None where the budget sets no limit."""

    seconds_used: float
    seconds_left: float | None
    trials_used: int
    trials_left: int | None

    @classmethod
    def of(cls, sweep: SweepRecord, trials: Sequence[Trial]) -> "BudgetUse":
        time, limit = sweep.settings.budget.time, sweep.settings.trial_limit
        used = sum(trial.uses_budget and not trial.added for trial in trials)
        return cls(sweep.seconds, time and max(0.0, time - sweep.seconds), used, limit and max(0, limit - used))

    def __str__(self) -> str:
        """Such as `4m 10s used, 5m 50s left; 12 trials started, 8 left`."""
        time = f"{duration(self.seconds_used)} used"
        time += "" if self.seconds_left is None else f", {duration(self.seconds_left)} left"
        trials = f"{self.trials_used} trial{'s' * (self.trials_used != 1)} started"
        return f"{time}; {trials}" + ("" if self.trials_left is None else f", {self.trials_left} left")
