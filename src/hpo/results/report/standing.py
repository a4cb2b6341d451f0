"""Puts trials in one order, although some were trained for much longer than others."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from hpo.core.metric import Metric
from hpo.core.trial import Trial, TrialState


def standings(trials: Sequence[Trial], metric: Metric) -> dict[int, float]:
    """By trial number, from near 0 for the worst to near 1 for the best. Trials that say nothing are left out.

    All are ranked at the share of their epochs that all have reached. Those that went on then trade places among
    themselves by their later scores. So a trial is never judged against one that was trained for longer.
    """
    judged = [t for t in trials if t.state is TrialState.DIVERGED or metric.score(t) is not None]
    best_by_epoch = [list(accumulate((metric.loss(getattr(r, metric.name)) for r in t.history), min)) for t in judged]
    diverged = np.array([trial.state is TrialState.DIVERGED for trial in judged], dtype=bool)
    reached = np.array([trial.epochs_done / trial.epochs for trial in judged])

    places = (np.arange(len(judged)) + 0.5) / max(1, len(judged))
    standing = np.empty(len(judged))
    standing[diverged] = places[: diverged.sum()].mean() if diverged.any() else 0
    standing[~diverged] = places[diverged.sum() :]
    for share in np.unique(reached[~diverged]):
        (rivals,) = np.nonzero(~diverged & (reached >= share))
        losses = np.array([best_by_epoch[i][max(1, round(share * judged[i].epochs)) - 1] for i in rivals])
        traded = np.empty(len(rivals))
        traded[np.argsort(-losses)] = np.sort(standing[rivals])
        _, tie = np.unique(losses, return_inverse=True)
        standing[rivals] = (np.bincount(tie, traded) / np.bincount(tie))[tie]
    return {trial.number: float(place) for trial, place in zip(judged, standing, strict=True)}
