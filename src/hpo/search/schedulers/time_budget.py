"""Divides what is left of a time budget between trying more trials and finishing the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpo.core.metric import Metric
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.schedulers.rungs import Rungs, full_seconds

SAFETY_MARGIN = 1.25
"""Time is reserved with this factor: epochs vary, and a job has to be started and its checkpoints written."""


@dataclass(frozen=True)
class TimeBudget:
    exploring_seconds: float
    """How much longer new trials and ordinary promotions may run. At 0 or below, it is time to finish the best."""
    to_finish: Sequence[Trial]
    """The unfinished trials that there is still time for, the likeliest winner first."""


def divide_time(rungs: Rungs, metric: Metric, seconds_left: float) -> TimeBudget:
    durations = {trial.number: seconds for trial in rungs.trials if (seconds := full_seconds(trial)) is not None}
    timed = [trial for trial in rungs.trials if trial.number in durations]
    if not timed:
        return TimeBudget(seconds_left, [])
    completed = [trial for trial in timed if trial.state is TrialState.COMPLETED]
    to_beat = min(map(metric.trial_loss, completed), default=math.inf)

    def could_win(trial: Trial) -> bool:
        return rungs.position(trial).place == 0 or metric.trial_loss(trial) < to_beat

    def seconds_to_finish(trial: Trial) -> float:
        return durations[trial.number] - trial.seconds

    unfinished = [trial for trial in timed if trial.state in RESUMABLE]
    fitting = sorted(
        (trial for trial in unfinished if seconds_to_finish(trial) <= seconds_left),
        key=lambda trial: (not could_win(trial), metric.trial_loss(trial), trial.number),
    )
    if not fitting and not completed:
        # Nothing fits, and the estimates may be wrong: the trial nearest to its end is the best hope.
        nearest = sorted(unfinished, key=seconds_to_finish)[:1]
        return TimeBudget(0 if nearest else seconds_left, nearest)

    # A new trial is pointless once even the quickest could not be trained in full.
    reserve = min(durations.values())
    being_finished = [t for t in fitting if t.state is TrialState.RUNNING and t.target_epoch == t.epochs]
    if leader := next((trial for trial in fitting if could_win(trial) and trial not in being_finished), None):
        # An ordinary job stops only between epochs, so one more of those has to fit as well.
        longest_epoch = max(trial.seconds / trial.epochs_done for trial in timed)
        reserve = max(reserve, SAFETY_MARGIN * seconds_to_finish(leader) + longest_epoch)
    return TimeBudget(seconds_left - reserve, fitting)
