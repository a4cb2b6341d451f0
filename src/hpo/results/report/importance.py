"""Which parameters decide a trial's standing, and whether chance could explain that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from hpo.core.trial import Trial

FEWEST_TRIALS = 12
_FALSE_ALARMS = 0.05
Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class Effect:
    parameter: str
    share: float
    """Of the variance in standing, beyond what the clearer effects explain and what chance would."""
    clear: bool


def effects(trials: Sequence[Trial], standing: Mapping[int, float], varied: Sequence[str]) -> list[Effect]:
    """Largest first, and empty when there are too few trials.

    A regression takes in one parameter at a time, the clearest first. A sampler settles on some value of a useless
    parameter just as its trials get good, so judging each parameter alone would give that one credit too.
    """
    trials = [trial for trial in trials if trial.number in standing]
    target = np.array([standing[trial.number] for trial in trials])
    if len(trials) < FEWEST_TRIALS or np.ptp(target) < 1e-9:
        return []
    waiting = {name: _columns(name, trials) for name in varied}
    model: Matrix = np.ones((len(trials), 1))
    found: list[Effect] = []
    while waiting:
        gains = {name: _gain(model, columns, target) for name, columns in waiting.items()}
        clearest = min(gains, key=lambda name: (gains[name][0], -gains[name][1]))
        if gains[clearest][0] * len(varied) > _FALSE_ALARMS:
            found += [Effect(name, share, clear=False) for name, (_, share) in gains.items()]
            break
        found.append(Effect(clearest, gains[clearest][1], clear=True))
        model = np.hstack([model, waiting.pop(clearest)])
    return sorted(found, key=lambda effect: (not effect.clear, -effect.share))


def _columns(name: str, trials: Sequence[Trial]) -> Matrix:
    """A parabola over the ranks of a number, which suits any scale, or else one column for each value."""
    present = np.array([name in trial.params for trial in trials])
    values = [trial.params[name] for trial in trials if name in trial.params]
    if values and all(type(value) in (int, float) for value in values):
        ordered = np.sort(values)
        rank = (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / len(values) - 1
        own = np.column_stack([rank, rank**2])
    else:
        kinds, kind = np.unique([repr(value) for value in values], return_inverse=True)
        own = np.eye(len(kinds))[kind]
    # Centred, so that a parameter which only one model has is not credited with that model's merit.
    columns = np.zeros((len(trials), own.shape[1]))
    columns[present] = own - own.mean(axis=0) if values else 0
    return columns


def _gain(model: Matrix, columns: Matrix, target: Matrix) -> tuple[float, float]:
    """The F-test's p-value for adding `columns`, and their omega squared."""
    (before, used), (after, using) = _fit(model, target), _fit(np.hstack([model, columns]), target)
    added, free = using - used, len(target) - using
    if added < 1 or free < 1:
        return 1.0, 0.0
    noise, explained = max(after / free, 1e-12), max(before - after, 0.0)
    share = (explained - added * noise) / (len(target) * float(target.var()) + noise)
    return float(fdtrc(added, free, explained / added / noise)), max(share, 0.0)


def _fit(model: Matrix, target: Matrix) -> tuple[float, int]:
    weights, _, rank, _ = np.linalg.lstsq(model, target, rcond=1e-9)
    return float(np.square(target - model @ weights).sum()), int(rank)
