"""Fitting the end of a search into its time budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpo.core.metric import Metric
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.schedulers.rungs import Rungs

_MARGIN = 1.25
"""Epochs vary, and a job has to be started and its checkpoints written."""


def epoch_seconds(trial: Trial) -> float:
    return trial.seconds / trial.epochs_done


def seconds_to_finish(trial: Trial) -> float:
    return (trial.epochs - trial.epochs_done) * epoch_seconds(trial)


@dataclass(frozen=True)
class TimeBudget:
    exploring_seconds: float
    """How much longer ordinary jobs may run. At 0 or below, it is time to finish the best."""
    to_finish: Sequence[Trial]
    """The unfinished trials that there is still time for, the likeliest winner first."""


def outlook(ladder: Rungs, metric: Metric, seconds_left: float) -> TimeBudget:
    timed = [trial for trial in ladder.trials if trial.history]
    if not timed:
        return TimeBudget(seconds_left, [])
    contenders = [trial for trial in timed if trial.state is TrialState.COMPLETED]
    to_beat = min((metric.loss(metric.score(trial)) for trial in contenders), default=math.inf)

    def could_win(trial: Trial) -> bool:
        return ladder.standing(trial)[1] == 0 or metric.loss(metric.score(trial)) < to_beat

    unfinished = [trial for trial in timed if trial.state in RESUMABLE]
    fitting = sorted(
        (trial for trial in unfinished if seconds_to_finish(trial) <= seconds_left),
        key=lambda trial: (not could_win(trial), metric.loss(metric.score(trial)), trial.number),
    )
    on_its_way = [t for t in fitting if t.state is TrialState.RUNNING and t.target_epoch == t.epochs]
    if not fitting and not contenders:
        # Nothing fits, and the estimates may be wrong: the nearest to its end is the best hope.
        return (
            TimeBudget(0, sorted(unfinished, key=seconds_to_finish)[:1]) if unfinished else TimeBudget(seconds_left, [])
        )

    # A new trial is pointless once even the quickest could not be trained in full.
    reserve = min(trial.epochs * epoch_seconds(trial) for trial in timed)
    if leader := next((trial for trial in fitting if could_win(trial) and trial not in on_its_way), None):
        # An ordinary job stops only between epochs, so one more of those has to fit as well.
        reserve = max(reserve, _MARGIN * seconds_to_finish(leader) + max(map(epoch_seconds, timed)))
    return TimeBudget(seconds_left - reserve, fitting)
