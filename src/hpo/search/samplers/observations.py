"""What a sampler learns from: one comparable figure for each trial, however far it was trained."""

from dataclasses import dataclass

import numpy as np

from hpo.core.trial import BROKEN, Trial
from hpo.search.samplers.transform import Array
from hpo.search.schedulers.rungs import Rungs

_BEST_KEPT = 40
_OTHERS_KEPT = 40


@dataclass(frozen=True)
class Observations:
    """A bounded number of trials, best first, so that a proposal costs the same in a sweep of any length."""

    trials: list[Trial]
    shares_ahead: Array
    """How much of the sweep beats each one. NaN for a trial that has yet to reach a rung."""

    @property
    def judged(self) -> int:
        return int(np.isfinite(self.shares_ahead).sum())


def gather(ladder: Rungs, rng: np.random.Generator) -> Observations:
    shares = shares_ahead(ladder)
    order = np.argsort(shares, kind="stable")
    judged, waiting = np.split(order, [np.isfinite(shares).sum()])
    best, others = np.split(judged, [_BEST_KEPT])
    kept = np.concatenate([best, others[np.sort(rng.permutation(len(others))[:_OTHERS_KEPT])], waiting[-_OTHERS_KEPT:]])
    return Observations([ladder.trials[index] for index in kept], shares[kept])


def shares_ahead(ladder: Rungs) -> Array:
    """Each pair of trials is compared at the highest rung that both have reached. A broken trial loses to all."""
    broken = np.array([trial.state in BROKEN for trial in ladder.trials], dtype=bool)
    heights = np.array([len(rung_losses) for rung_losses in ladder.rung_losses], dtype=int) * ~broken
    ahead = np.zeros(len(heights))
    for rung in range(len(ladder.rungs)):
        here = np.flatnonzero(heights > rung)
        rung_losses, last = (
            np.array([ladder.rung_losses[index][rung] for index in here.tolist()]),
            heights[here] == rung + 1,
        )
        for these, rivals in ((last, np.sort(rung_losses)), (~last, np.sort(rung_losses[last]))):
            # A tie counts as half, and so does a trial against itself.
            ahead[here[these]] += (
                rivals.searchsorted(rung_losses[these]) + rivals.searchsorted(rung_losses[these], "right")
            ) / 2
    ahead[broken] = (heights > 0).sum() + broken.sum() / 2
    judged = broken | (heights > 0)
    return np.where(judged, ahead / max(1, judged.sum()), np.nan)
