"""A rough figure for the work that a sweep has left."""

from collections.abc import Sequence
from statistics import fmean

from hpo.core.trial import RESUMABLE, Trial
from hpo.search.schedulers.rungs import HALVING_POLICIES, rung_epochs
from hpo.storage.records import SweepRecord


def seconds_left(sweep: SweepRecord, trials: Sequence[Trial], seconds: float, workers: int) -> float | None:
    """None until there is something to go by."""
    limit = sweep.settings["budget"]["time"]
    estimates = [] if limit is None else [max(0.0, limit - seconds)]
    timed = [trial for trial in trials if trial.history]
    if timed and sweep.trial_limit is not None:
        epochs = round(fmean(trial.epochs for trial in timed))
        schedule = HALVING_POLICIES[sweep.settings["search"]["early_stopping"]]
        stops = [0, *rung_epochs(schedule.shares, epochs)]
        planned = sum(
            -(-sweep.trial_limit // schedule.closing_factor**rung) * (stops[rung + 1] - stops[rung])
            for rung in range(len(stops) - 1)
        )
        if confirm := sweep.settings["confirm"]:
            planned += confirm["top"] * confirm["seeds"] * epochs
        done = sum(trial.epochs_done for trial in timed)
        owed = [max(0, trial.target_epoch - trial.epochs_done) for trial in trials if trial.state in RESUMABLE]
        unstarted = max(0, sweep.trial_limit - len(trials)) * stops[1]
        left = max(max(planned - done, sum(owed) + unstarted) / workers, *owed, 0)
        estimates.append(left * sum(trial.seconds for trial in timed) / done)
    return min(estimates, default=None)
