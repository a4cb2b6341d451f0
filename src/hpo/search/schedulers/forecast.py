"""Forecasts a trial's error for the case that it gets all the time that is left.

Learning curves are close to power laws. A probe's error falls slowly with its images, and ends with the last of them.
That of a trial which is trained falls fast with its time, until it levels off. So such a trial may be far behind, and
yet the one to back.
"""

import math
from dataclasses import replace

from hpo.core.metric import Metric
from hpo.core.trial import RESUMABLE, Trial
from hpo.search.schedulers.time_budget import TimeLeft


def error(trial: Trial, metric: Metric) -> float:
    """How far the trial's best result is from a perfect 1. Accuracy stands in for a loss, which has no such scale."""
    best = metric.best_result(trial.history)
    assert best is not None
    return 1 - float(best.metrics[metric.name if metric.maximize else "val_accuracy"])


def reachable_epoch(trial: Trial, time: TimeLeft) -> float:
    if trial.state not in RESUMABLE:
        return trial.epochs_done
    seconds = max(0.0, min(time.for_training, time.seconds - trial.timings.test))
    epoch = trial.epochs_done * (1 + seconds / trial.training_seconds)
    return min(1.0, epoch) if trial.is_single_pass else epoch


def final_error(trial: Trial, metric: Metric, time: TimeLeft) -> float:
    exponent = time.policy.probe_exponent if trial.is_single_pass else time.policy.training_exponent
    if not trial.is_single_pass and len(trial.history) >= time.policy.results_for_own_exponent:
        earlier = _half_as_far(trial)
        pace, earlier_pace = _pace(earlier, trial, metric), _pace(_half_as_far(earlier), earlier, metric)
        # A curve that is getting steeper, as it does during the warm-up, is taken to steepen as much again.
        exponent = min(exponent, pace + max(0, pace - earlier_pace))
    return error(trial, metric) * float((trial.epochs_done / reachable_epoch(trial, time)) ** exponent)


def _half_as_far(trial: Trial) -> Trial:
    """The trial as it was after about half of its training, or else at its first result."""
    history = tuple(result for result in trial.history if result.epoch <= 0.6 * trial.epochs_done)
    return replace(trial, history=history or trial.history[:1])


def _pace(earlier: Trial, later: Trial, metric: Metric) -> float:
    """The power of its time with which a trial's error has fallen between two moments."""
    before, after = error(earlier, metric), error(later, metric)
    return math.log(before / after) / math.log(later.epochs_done / earlier.epochs_done) if before > after > 0 else 0.0
