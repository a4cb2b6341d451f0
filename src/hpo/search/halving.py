"""Successive halving that pauses and promotes (Li et al., 2020), with rungs as shares of a trial's epochs."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from hpo.domain.metric import Metric
from hpo.domain.pareto import pareto_order
from hpo.domain.trial import Trial, TrialState

FACTOR = 3


def shares_of(early_stopping: str) -> tuple[Fraction, ...]:
    return (Fraction(1),) if early_stopping == "none" else (Fraction(1, FACTOR**2), Fraction(1, FACTOR), Fraction(1))


def rung_epochs(shares: Sequence[Fraction], epochs: int) -> list[int]:
    return [max(1, (2 * epochs * share.numerator + share.denominator) // (2 * share.denominator)) for share in shares]


class Ladder:
    """The trials that have reached each rung, best first by their score at that rung, and by any costs."""

    def __init__(self, trials: Sequence[Trial], objectives: Sequence[Metric], shares: Sequence[Fraction]) -> None:
        metric, *costs = objectives
        self.trials = trials
        self._epochs = {epochs: rung_epochs(shares, epochs) for epochs in {trial.epochs for trial in trials}}
        entries: list[list[tuple[float, int, Trial]]] = [[] for _ in shares]
        for trial in trials:
            for rung, epoch in zip(entries, self._epochs[trial.epochs], strict=True):
                if trial.epochs_done >= epoch:
                    rung.append((metric.loss(metric.score(trial, epoch)), trial.number, trial))
        self.rungs = [[trial for *_, trial in sorted(rung)] for rung in entries]
        for index, scored in enumerate(map(sorted, entries) if costs else ()):
            points = [(loss, *(cost.loss(cost.score(trial)) for cost in costs)) for loss, _, trial in scored]
            self.rungs[index] = [scored[place][2] for place in pareto_order(points)]
        self._places = {t.number: (i, place) for i, rung in enumerate(self.rungs) for place, t in enumerate(rung)}

    def standing(self, trial: Trial) -> tuple[int, int]:
        """The highest rung that it has reached, or -1, and its place there from 0."""
        return self._places.get(trial.number, (-1, 0))

    def share_ahead(self, trial: Trial) -> float:
        """How much of its rung is better than it."""
        rung, place = self.standing(trial)
        return place / len(self.rungs[rung]) if rung >= 0 else 0.0

    def next_stop(self, trial: Trial) -> int:
        return next(epoch for epoch in self._epochs[trial.epochs] if epoch > trial.epochs_done)

    def promotable(self, *, last_call: bool) -> Iterator[Trial]:
        """Paused trials in the top third of their rung, from the highest rung down.

        With `last_call`, no new trial will come. A rung that is complete then rounds its third up,
        so that its best always goes on.
        """
        running = [self.standing(trial)[0] for trial in self.trials if trial.state is TrialState.RUNNING]
        found: list[list[Trial]] = []
        for index, rung in enumerate(self.rungs[:-1]):
            complete = last_call and not any(found) and all(reached >= index for reached in running)
            top = rung[: math.ceil(len(rung) / FACTOR) if complete else len(rung) // FACTOR]
            found.append([t for t in top if t.state is TrialState.PAUSED and self.standing(t)[0] == index])
        # A trial that is short of the first rung has not been judged yet, and goes before all others.
        yield from (t for t in self.trials if t.state is TrialState.PAUSED and self.standing(t)[0] < 0)
        yield from (trial for trials in reversed(found) for trial in trials)
