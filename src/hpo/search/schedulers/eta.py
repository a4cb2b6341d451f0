"""A rough estimate of the time that a sweep still needs, for the live display."""

import math
from collections.abc import Sequence
from statistics import fmean

from hpo.config.settings import Settings
from hpo.core.trial import RESUMABLE, Trial, TrialState
from hpo.search.rungs import HALVING_POLICIES


def seconds_left(settings: Settings, trials: Sequence[Trial], seconds: float, workers: int) -> float | None:
    """The sooner of the time budget's end and the trial budget's. None until there is something to go by."""
    by_time = None if settings.budget.time is None else max(0.0, settings.budget.time - seconds)
    estimates = (by_time, _seconds_for_trial_budget(settings, trials, workers))
    return min((estimate for estimate in estimates if estimate is not None), default=None)


def _seconds_for_trial_budget(settings: Settings, trials: Sequence[Trial], workers: int) -> float | None:
    timed = [trial for trial in trials if trial.history and not trial.has_auto_epochs]
    lengths = [trial.epochs_done if trial.state is TrialState.COMPLETED else trial.epochs for trial in timed]
    known_lengths = [length for length in lengths if length < math.inf]
    if not known_lengths or settings.trial_limit is None:
        return None
    epochs = round(fmean(known_lengths))
    policy = HALVING_POLICIES[settings.search.early_stopping if len(known_lengths) == len(lengths) else "none"]
    rung_epochs = [0, *policy.rung_epochs(epochs)]
    planned = sum(
        math.ceil(settings.trial_limit / policy.final_reduction_factor**rung) * (end - rung_epochs[rung])
        for rung, end in enumerate(rung_epochs[1:])
    )
    if settings.confirmation:
        planned += settings.confirmation.top * settings.confirmation.seeds * epochs
    done = sum(trial.epochs_done for trial in timed)
    targets = ((t, epochs if t.target_epoch == math.inf else t.target_epoch) for t in trials if t.state in RESUMABLE)
    in_progress = [max(0, target - trial.epochs_done) for trial, target in targets]
    unstarted = max(0, settings.trial_limit - len(trials)) * rung_epochs[1]
    epochs_left = max(max(planned - done, sum(in_progress) + unstarted) / workers, *in_progress, 0)
    return epochs_left * sum(trial.seconds for trial in timed) / done
