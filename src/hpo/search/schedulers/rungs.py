"""Successive halving that pauses and promotes (Li et al., 2020), with rungs as shares of a trial's epochs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from statistics import geometric_mean

from hpo.core.metric import Metric
from hpo.core.pareto import pareto_order
from hpo.core.trial import Trial, TrialState


@dataclass(frozen=True)
class HalvingPolicy:
    shares: tuple[Fraction, ...]
    factor: int = 3
    """One trial in so many goes on from a rung."""
    closing_factor: int = 3
    """The same, once the last trial has started. The winner is then among those at hand, so more get a chance."""
    spare_places: int = 0
    """A rung above the first promotes as if it had this many more trials."""
    cost_power: float = 0
    """How much higher a slow trial has to rank, under a time budget."""


HALVING_POLICIES = {
    "auto": HalvingPolicy(
        (Fraction(1, 16), Fraction(1, 6), Fraction(2, 5), Fraction(1)),
        factor=4,
        closing_factor=2,
        spare_places=1,
        cost_power=0.5,
    ),
    "asha": HalvingPolicy((Fraction(1, 9), Fraction(1, 3), Fraction(1))),
    "none": HalvingPolicy((Fraction(1),)),
}


def rung_epochs(shares: Sequence[Fraction], epochs: int) -> list[int]:
    return [max(1, (2 * epochs * share.numerator + share.denominator) // (2 * share.denominator)) for share in shares]


class Scorer:
    """Remembers what it has worked out for each trial, until that trial changes."""

    def __init__(self, metric: Metric, shares: Sequence[Fraction]) -> None:
        self._metric = metric
        self.stops = cache(partial(rung_epochs, shares))
        self._known: dict[int, tuple[Trial, tuple[float, ...], float]] = {}

    def look_up(self, trial: Trial) -> tuple[Trial, tuple[float, ...], float]:
        """The trial, its loss at each rung that it has reached, and the seconds of a full training."""
        known = self._known.get(trial.number)
        if known is None or known[0] is not trial:
            reached = (epoch for epoch in self.stops(trial.epochs) if epoch <= trial.epochs_done)
            losses = tuple(self._metric.loss(self._metric.score(trial, epoch)) for epoch in reached)
            known = self._known[trial.number] = trial, losses, trial.seconds / max(1, trial.epochs_done) * trial.epochs
        return known


class Rungs:
    """The trials that have reached each rung, best first by their score at that rung, and by any costs."""

    def __init__(
        self, trials: Sequence[Trial], schedule: HalvingPolicy, scorer: Scorer, costs: Sequence[Metric], *, timed: bool
    ) -> None:
        """With `timed`, the budget is one of time, so that a slow trial is an expensive one."""
        self.trials, self._schedule, self._stops = trials, schedule, scorer.stops
        known = [scorer.look_up(trial) for trial in trials]
        self.rung_losses = [losses for _, losses, _ in known]
        """What orders each trial at each rung that it has reached. Lower is better."""
        self.cost_seconds = {trial.number: seconds for trial, _, seconds in known if timed and seconds > 0}
        self.rungs: list[list[Trial]] = []
        for rung in range(len(schedule.shares)):
            scored = sorted(
                (rung_losses[rung], index)
                for index, rung_losses in enumerate(self.rung_losses)
                if len(rung_losses) > rung
            )
            if costs:
                points = [(loss, *(cost.loss(cost.score(trials[i])) for cost in costs)) for loss, i in scored]
                scored = [scored[place] for place in pareto_order(points)]
                for place, (_, index) in enumerate(scored):
                    self.rung_losses[index] = (
                        *self.rung_losses[index][:rung],
                        place,
                        *self.rung_losses[index][rung + 1 :],
                    )
            self.rungs.append([trials[index] for _, index in scored])
        self._places = {t.number: (i, place) for i, rung in enumerate(self.rungs) for place, t in enumerate(rung)}
        self._usual_price = geometric_mean(self.cost_seconds.values()) if self.cost_seconds else 1.0

    def standing(self, trial: Trial) -> tuple[int, int]:
        """The highest rung that it has reached, or -1, and its place there from 0."""
        return self._places.get(trial.number, (-1, 0))

    def next_stop(self, trial: Trial) -> int:
        return next(epoch for epoch in self._stops(trial.epochs) if epoch > trial.epochs_done)

    def wait(self, trial: Trial) -> float:
        """How far it is from promotion, which it has earned at 1 or below. An expensive trial has to rank higher."""
        rung, place = self.standing(trial)
        if not 0 <= rung < len(self.rungs) - 1:
            return 0.0
        rivals = len(self.rungs[rung]) + (self._schedule.spare_places if rung else 0)
        price = self.cost_seconds.get(trial.number, self._usual_price) / self._usual_price
        return float((place + 1) * self._schedule.factor / rivals * price**self._schedule.cost_power)

    def promotable(self, *, no_new_trials: bool) -> Iterator[Trial]:
        """The paused trials that have earned it, from the highest rung down.

        With `last_call`, no new trial will come. A rung that is complete then rounds its share up,
        so that its best always goes on.
        """
        running = [self.standing(trial)[0] for trial in self.trials if trial.state is TrialState.RUNNING]
        paused = sorted((trial for trial in self.trials if trial.state is TrialState.PAUSED), key=self.wait)
        found: list[list[Trial]] = []
        for index, rung in enumerate(self.rungs[:-1]):
            complete = no_new_trials and not any(found) and all(reached >= index for reached in running)
            places = math.ceil(len(rung) / self._schedule.closing_factor) if complete else 0
            waiting = (trial for trial in paused if self.standing(trial)[0] == index)
            found.append([trial for trial in waiting if self.wait(trial) <= 1 or self.standing(trial)[1] < places])
        # A trial that is short of the first rung has not been judged yet, and goes before all others.
        yield from (trial for trial in paused if self.standing(trial)[0] < 0)
        yield from (trial for trials in reversed(found) for trial in trials)
