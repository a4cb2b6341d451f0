"""What fits in the rest of a time budget, and how fixed-length trials divide it between exploring and finishing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.schedulers.rungs import Rungs, full_seconds

SAFETY_MARGIN = 1.25
"""Time is reserved with this factor: epochs vary, and a job has to be started and its checkpoints written."""
_LARGEST_RESERVE = 0.7
"""At most this fraction of the budget is reserved for finishing, so that one slow trial cannot take all of it."""
_SHORTEST_JOB_SECONDS = 0.3


@dataclass(frozen=True)
class TimeLeft:
    """The rest of a time budget, at the moment of a decision."""

    seconds: float
    for_training: float
    """`seconds`, less what is reserved for confirming and testing the winner."""
    usable: float
    """The whole budget less the start-up and the reserves: the most that any one trial could have been trained."""

    def has_room_for(self, trial: Trial) -> bool:
        """Whether the trial can take a step or more, be validated, and be tested should it win."""
        least = _SHORTEST_JOB_SECONDS + SAFETY_MARGIN * (trial.timings.step + trial.timings.validation)
        return least < min(self.for_training, self.seconds - trial.timings.test)

    def has_room_for_a_new_trial(self, trials: Sequence[Trial]) -> bool:
        """Judged by a usual trial. Until some trial has a result, any time at all is worth a try."""
        timings = [trial.timings for trial in trials if trial.history]
        if not timings:
            return self.seconds > 0
        usual = median(each.step + each.validation for each in timings)
        return _SHORTEST_JOB_SECONDS + 2 * usual < self.for_training


def test_seconds(ranking: Ranking) -> float:
    """The time to reserve for testing the leader."""
    return ranking.leader.timings.test if ranking.leader else 0.0


def confirmation_seconds(ranking: Ranking, workers: int) -> float:
    """The time that it takes to train today's finalists again on fresh seeds, and to test the winner's replicas."""
    durations = [trial.seconds for trial in ranking.finalists for _ in range(ranking.confirm_seeds)]
    if not durations:
        return 0.0
    training = sum(sorted(durations, reverse=True)[::workers])  # The longest job of each round.
    return SAFETY_MARGIN * training + math.ceil(ranking.confirm_seeds / workers) * test_seconds(ranking)


@dataclass(frozen=True)
class TimeBudget:
    exploring_seconds: float
    """How much longer new trials and ordinary promotions may run. At 0 or below, it is time to finish the best."""
    to_finish: Sequence[Trial]
    """The unfinished trials that have a score, the likeliest winner first."""


def divide_time(rungs: Rungs, metric: Metric, time: TimeLeft) -> TimeBudget:
    durations = {trial.number: seconds for trial in rungs.trials if (seconds := full_seconds(trial)) is not None}
    timed = [trial for trial in rungs.trials if trial.number in durations]
    if not timed:
        return TimeBudget(time.for_training, [])
    completed = [trial for trial in timed if trial.state is TrialState.COMPLETED]
    to_beat = min(map(metric.trial_loss, completed), default=math.inf)

    def could_win(trial: Trial) -> bool:
        rung, place = rungs.position(trial)
        return (rung >= 0 and place == 0) or metric.trial_loss(trial) < to_beat

    def seconds_to_finish(trial: Trial) -> float:
        return durations[trial.number] - trial.seconds

    unfinished = sorted(
        (trial for trial in timed if trial.state in RESUMABLE),
        key=lambda trial: (not could_win(trial), metric.trial_loss(trial), trial.number),
    )
    if unfinished and not completed and seconds_to_finish(unfinished[0]) > time.for_training:
        # The leader is too slow to finish. A quick trial may pass it by its last epoch, and costs little to try.
        quick = [trial for trial in unfinished if seconds_to_finish(trial) <= time.for_training / 3][:1]
        unfinished = [*quick, *(trial for trial in unfinished if trial not in quick)]

    # A new trial is pointless once even the quickest could not be trained in full.
    reserve = min(durations.values())
    being_finished = [t for t in unfinished if t.state is TrialState.RUNNING and t.target_epoch == t.epochs]
    if waiting := [trial for trial in unfinished if could_win(trial) and trial not in being_finished]:
        leader = min(waiting, key=metric.trial_loss)
        reserve = max(reserve, SAFETY_MARGIN * seconds_to_finish(leader) + leader.seconds / leader.epochs_done)
    return TimeBudget(time.for_training - min(reserve, _LARGEST_RESERVE * time.usable), unfinished)
