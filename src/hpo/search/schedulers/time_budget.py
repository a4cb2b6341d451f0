"""What fits in the rest of a time budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from hpo.core.ranking import Ranking
from hpo.core.trial import Trial
from hpo.search.policy import SchedulerPolicy


@dataclass(frozen=True)
class TimeLeft:
    """The rest of a time budget, at the moment of a decision."""

    seconds: float
    for_training: float
    """`seconds`, less what is reserved for confirming and testing the winner."""
    usable: float
    """The whole budget less the start-up and the reserves: the most that any one trial could have been trained."""
    policy: SchedulerPolicy

    def has_room_for(self, trial: Trial) -> bool:
        """Whether the trial can take a step or more, be validated, and be tested should it win."""
        work = trial.timings.step + trial.timings.validation
        least = self.policy.shortest_job_seconds + self.policy.safety_margin * work
        return least < min(self.for_training, self.seconds - trial.timings.test)

    def has_room_for_a_new_trial(self, trials: Sequence[Trial]) -> bool:
        """Judged by a usual trial's first result. Until some trial has one, any time at all is worth a try."""
        costs = [trial.timings.step + trial.history[0].validation_seconds for trial in trials if trial.history]
        if not costs:
            return self.seconds > 0
        return self.policy.shortest_job_seconds + 2 * median(costs) < self.for_training


def test_seconds(ranking: Ranking) -> float:
    """The time to reserve for testing the leader."""
    return ranking.leader.timings.test if ranking.leader else 0.0


def confirmation_seconds(ranking: Ranking, workers: int, policy: SchedulerPolicy) -> float:
    """The time that it takes to train today's finalists again on fresh seeds, and to test the winner's replicas."""
    # Most of a probe's time went into its features, which its replicas find in the cache.
    seconds = [t.seconds / ranking.confirm_seeds if t.is_single_pass else t.seconds for t in ranking.finalists]
    durations = seconds * ranking.confirm_seeds
    if not durations:
        return 0.0
    training = sum(sorted(durations, reverse=True)[::workers])  # The longest job of each round.
    return policy.safety_margin * training + math.ceil(ranking.confirm_seeds / workers) * test_seconds(ranking)
