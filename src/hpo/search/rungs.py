"""Successive halving that pauses and promotes (Li et al., 2020).

Rungs are fractions of a trial's epochs or, with `epochs: auto`, seconds of training.

The schedulers, the samplers, warm starts and the report all compare trials of different lengths by these rungs.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import accumulate
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from hpo.config.settings import Settings
from hpo.config.space import Space
from hpo.core.auto_epochs import RUNG_SECONDS
from hpo.core.metric import Metric, objective_losses
from hpo.core.pareto import Losses, layers, pareto_order
from hpo.core.trial import BROKEN, Trial, TrialState
from hpo.search.policy import SchedulerPolicy


@dataclass(frozen=True)
class HalvingPolicy:
    """One value of `search.early_stopping`."""

    fractions: tuple[Fraction, ...]
    """Where the rungs are, as fractions of a trial's epochs. The last is the end of training."""
    reduction_factor: int = 3
    """One trial in this many is promoted from a rung."""
    final_reduction_factor: int = 3
    """The reduction factor after the last trial has started. It is smaller, so more trials are promoted."""
    extra_rivals: int = 0
    """A rung above the first promotes as if it held this many more trials, and so promotes its leader sooner."""
    cost_exponent: float = 0
    """Under a time budget, a trial that is k times as slow as usual must rank k to this power times as high."""
    measured_length: float | None = None
    """Where trials set their own length, the results of the first that ended. It is infinite until one has."""

    def rung_epochs(self, epochs: float) -> tuple[float, ...]:
        """The epoch of each rung in a trial of this length. All are infinite for a trial with no fixed length."""
        if self.measured_length is None:
            return _rung_epochs(self.fractions, epochs)
        rungs = _rung_epochs(self.fractions, self.measured_length)
        return tuple(rung if rung < self.measured_length else math.inf for rung in rungs)

    @property
    def num_rungs(self) -> int:
        return len(self.fractions)

    def reached_epochs(self, trial: Trial) -> list[float]:
        """The trial's epoch at each rung that it has reached. A completed trial has reached all."""
        completed = trial.state is TrialState.COMPLETED
        return [epoch for epoch in self.rung_epochs(trial.epochs) if completed or epoch <= trial.epochs_done]

    def first_rung_epoch(self, trial: Trial) -> float:
        """Infinite while that is unknown."""
        return self.rung_epochs(trial.epochs)[0]


@dataclass(frozen=True)
class TimeHalvingPolicy(HalvingPolicy):
    """The policy of `epochs: auto`. A trial's score at a rung is that of its first result from then on."""

    fractions: tuple[Fraction, ...] = (Fraction(1),)
    final_reduction_factor: int = 2
    first_rung_seconds: float | None = None
    """Where new trials pause. They pass the lower rungs, and without early stopping all of them."""

    @property
    def num_rungs(self) -> int:
        return len(RUNG_SECONDS)

    def reached_epochs(self, trial: Trial) -> list[float]:
        seconds = list(accumulate(result.training_seconds for result in trial.history))
        indices = (bisect_left(seconds, rung) for rung in RUNG_SECONDS)
        epochs = [trial.history[index].epoch if index < len(seconds) else math.inf for index in indices]
        return epochs if trial.state is TrialState.COMPLETED else [epoch for epoch in epochs if epoch < math.inf]

    def first_rung_epoch(self, trial: Trial) -> float:
        rung = bisect_left(RUNG_SECONDS, self.first_rung_seconds or math.inf)
        return next(iter(self.reached_epochs(trial)[rung:]), math.inf)


HALVING_POLICIES = {
    "auto": HalvingPolicy(
        (Fraction(1, 16), Fraction(1, 6), Fraction(2, 5), Fraction(1)),
        reduction_factor=4,
        final_reduction_factor=2,
        extra_rivals=1,
        cost_exponent=0.5,
    ),
    "asha": HalvingPolicy((Fraction(1, 9), Fraction(1, 3), Fraction(1))),
    "none": HalvingPolicy((Fraction(1),)),
}


def policy_for(settings: Settings, space: Space, scheduling: SchedulerPolicy | None = None) -> HalvingPolicy:
    if space.schema.is_define_by_run:  # Optuna's pruner stops such trials.
        return HALVING_POLICIES["none"]
    if not space.has_auto_epochs:
        policy = HALVING_POLICIES[settings.search.early_stopping]
        return replace(policy, measured_length=math.inf) if space.schema.sets_own_length else policy
    assert settings.budget.time is not None
    if settings.search.early_stopping == "none":
        return TimeHalvingPolicy()
    wanted = (scheduling or SchedulerPolicy()).first_rung_fraction * settings.budget.time
    return TimeHalvingPolicy(first_rung_seconds=min(RUNG_SECONDS, key=lambda rung: abs(math.log(rung / wanted))))


@cache
def _rung_epochs(fractions: tuple[Fraction, ...], epochs: float) -> tuple[float, ...]:
    if epochs == math.inf:
        return (math.inf,) * len(fractions)
    return tuple(max(1, math.floor(int(epochs) * fraction + Fraction(1, 2))) for fraction in fractions)


class _Summary(NamedTuple):
    trial: Trial
    losses: tuple[Losses, ...]
    """The trial's loss in each objective, at each rung that it has reached."""
    cost_seconds: float
    """The time that a full training takes, or 0 if that is unknown."""


class RungCache:
    """Remembers each trial's losses at its rungs until the trial changes, so that a decision stays cheap."""

    def __init__(self, policy: HalvingPolicy, objectives: Sequence[Metric]) -> None:
        self.policy, self.objectives = policy, objectives
        self._known: dict[int, _Summary] = {}

    def summary(self, trial: Trial) -> _Summary:
        known = self._known.get(trial.number)
        if known is None or known.trial is not trial:
            reached = self.policy.reached_epochs(trial)
            losses = tuple(objective_losses(trial, self.objectives, epoch) for epoch in reached)
            known = self._known[trial.number] = _Summary(trial, losses, full_seconds(trial) or 0)
        return known


def full_seconds(trial: Trial) -> float | None:
    """How long the trial takes in all, at its pace so far. None without a result, or without a known length."""
    if trial.state is TrialState.COMPLETED:
        return trial.seconds
    if not trial.history or trial.epochs == math.inf:
        return None
    # An epoch has one validation, however many results the trial has inside its epochs.
    epoch_seconds = trial.training_seconds / trial.epochs_done + trial.history[-1].validation_seconds
    return trial.seconds + epoch_seconds * (trial.epochs - trial.epochs_done)


class Position(NamedTuple):
    rung: int
    """The highest rung that a trial has reached, or -1."""
    place: int
    """The trial's place at that rung, where 0 is the best."""


class Rungs:
    """The trials that have reached each rung, ordered by their score at that rung."""

    def __init__(self, trials: Sequence[Trial], cache: RungCache, *, weigh_cost: bool = False) -> None:
        """With `weigh_cost`, the budget is one of time, so a slow trial has to rank higher to be promoted."""
        self.trials, self.policy = trials, cache.policy
        self._summaries = [cache.summary(trial) for trial in trials]
        self.rung_losses: list[list[float]] = [[] for _ in trials]
        """For each trial, what orders it at each rung that it has reached. In a Pareto search this is its place."""
        self._ordered: list[list[int]] = []
        """For each rung, the indices of its trials, best first."""
        is_pareto = len(cache.objectives) > 1
        for rung in range(self.policy.num_rungs):
            here = sorted((s.losses[rung][0], index) for index, s in enumerate(self._summaries) if len(s.losses) > rung)
            if is_pareto:
                order = pareto_order([self._summaries[index].losses[rung] for _, index in here])
                here = [(place, here[each][1]) for place, each in enumerate(order)]
            for loss, index in here:
                self.rung_losses[index].append(loss)
            self._ordered.append([index for _, index in here])
        self._positions = {
            trials[index].number: Position(rung, place)
            for rung, indices in enumerate(self._ordered)
            for place, index in enumerate(indices)
        }
        self._cost_seconds = {s.trial.number: s.cost_seconds for s in self._summaries if weigh_cost and s.cost_seconds}
        self._usual_seconds = geometric_mean(self._cost_seconds.values()) if self._cost_seconds else 1.0

    def position(self, trial: Trial) -> Position:
        return self._positions.get(trial.number, Position(-1, 0))

    def next_rung_epoch(self, trial: Trial) -> float:
        return next(epoch for epoch in self.policy.rung_epochs(trial.epochs) if epoch > trial.epochs_done)

    def relative_cost(self, trial: Trial) -> float:
        """The trial's time for a full training over that of a usual trial. It is 1 unless cost is weighed."""
        return self._cost_seconds.get(trial.number, self._usual_seconds) / self._usual_seconds

    def promotion_distance(self, trial: Trial) -> float:
        """The trial's place at its rung over the number of places that are promoted. At 1 or below, it is promoted."""
        rung, place = self.position(trial)
        if not 0 <= rung < len(self._ordered) - 1:
            return 0.0
        rivals = len(self._ordered[rung]) + (self.policy.extra_rivals if rung else 0)
        handicap: float = self.relative_cost(trial) ** self.policy.cost_exponent
        return (place + 1) * self.policy.reduction_factor / rivals * handicap

    def promotable(self, *, no_new_trials: bool) -> Iterator[Trial]:
        """The paused trials that have earned more training, from the highest rung down.

        With `no_new_trials`, a rung that no trial can still reach rounds its promotions up, so its best always goes on.
        """
        running = [self.position(trial).rung for trial in self.trials if trial.state is TrialState.RUNNING]
        paused = sorted((t for t in self.trials if t.state is TrialState.PAUSED), key=self.promotion_distance)
        found: list[list[Trial]] = []
        for rung, indices in enumerate(self._ordered[:-1]):
            is_final = no_new_trials and not any(found) and all(reached >= rung for reached in running)
            places = math.ceil(len(indices) / self.policy.final_reduction_factor) if is_final else 0
            waiting = (trial for trial in paused if self.position(trial).rung == rung)
            found.append([t for t in waiting if self.promotion_distance(t) <= 1 or self.position(t).place < places])
        # A trial that is short of the first rung has not been compared yet, and goes before all others.
        yield from (trial for trial in paused if self.position(trial).rung < 0)
        yield from (trial for trials in reversed(found) for trial in trials)

    def survives(self, trial: Trial) -> bool:
        """Whether a trial that cannot be paused goes on from its rung, as in Ray's ASHAScheduler.

        It cannot wait for rivals, so it is compared with those so far, and the number of places is rounded up.
        A tie with the last of those places goes on too, and so does a trial on the rung's Pareto front.
        """
        rung, place = self.position(trial)
        if rung < 0:
            return True
        indices = self._ordered[rung]
        last_promoted = indices[math.ceil(len(indices) / self.policy.reduction_factor) - 1]
        front = layers([self._summaries[index].losses[rung] for index in indices])[0]
        return self.rung_losses[indices[place]][rung] <= self.rung_losses[last_promoted][rung] or place in front

    def percentiles(self) -> dict[int, float]:
        """The fraction of the trials that beat each trial, by number. One that has reached no rung is left out.

        Each pair of trials is compared at the highest rung that both have reached, so longer training is no
        advantage. A trial that diverged or failed loses to all others.
        """
        broken = np.array([trial.state in BROKEN for trial in self.trials], dtype=bool)
        rungs_reached = np.array([len(losses) for losses in self.rung_losses], dtype=int) * ~broken
        beaten_by = np.zeros(len(self.trials))
        for rung in range(len(self._ordered)):
            here = np.flatnonzero(rungs_reached > rung)
            losses = np.array([self.rung_losses[index][rung] for index in here.tolist()])
            ends_here = rungs_reached[here] == rung + 1
            # A pair is compared at this rung if at least one of the two got no further.
            for these, rivals in ((ends_here, np.sort(losses)), (~ends_here, np.sort(losses[ends_here]))):
                # A tie counts as half, and so does a trial against itself.
                ahead = rivals.searchsorted(losses[these]) + rivals.searchsorted(losses[these], "right")
                beaten_by[here[these]] += ahead / 2
        beaten_by[broken] = (rungs_reached > 0).sum() + broken.sum() / 2
        ranked = np.flatnonzero(broken | (rungs_reached > 0)).tolist()
        return {self.trials[index].number: float(beaten_by[index]) / len(ranked) for index in ranked}


def percentiles_of(trials: Sequence[Trial], metric: Metric) -> dict[int, float]:
    """`Rungs.percentiles` for a stored sweep. Diverged trials rank last, and crashed ones are left out.

    It uses the rungs of `auto` whatever the sweep did, since a trial's history gives its score at any epoch.
    """
    informative = [trial for trial in trials if trial.state is TrialState.DIVERGED or trial.state not in BROKEN]
    policy = TimeHalvingPolicy() if any(trial.has_auto_epochs for trial in trials) else HALVING_POLICIES["auto"]
    return Rungs(informative, RungCache(policy, [metric])).percentiles()
