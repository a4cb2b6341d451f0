"""What a script on Ray Tune would do: an Optuna sampler, with or without Ray's stopping ASHA."""

import math
from collections import Counter

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from experiments.search.replaying.table import Column, Pool, Table


class StoppingRule:
    """The rule of Ray's `ASHAScheduler`: stop a trial that is short of the best 1/factor of those before it."""

    def __init__(self, grace: int, factor: int, steps: int) -> None:
        self._factor = factor
        self._rungs: dict[int, list[float]] = {grace * factor**k: [] for k in range(steps.bit_length())}

    def stops(self, step: int, loss: float) -> bool:
        if (earlier := self._rungs.get(step)) is None:
            return False
        behind = bool(earlier) and loss > np.percentile(earlier, 100 / self._factor)
        earlier.append(loss)
        return bool(behind)


class Stock:
    """As with Ray's `OptunaSearch`, a trial that is stopped completes with its last value."""

    def __init__(self, table: Table, seed: int, trials: int, asha: tuple[int, int] | None) -> None:
        """`asha` is the grace period and the factor. Without it, this is random search."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=seed) if asha else optuna.samplers.RandomSampler(seed)
        self._study = optuna.create_study(sampler=sampler)
        self._rule = StoppingRule(*asha, table.steps) if asha else None
        self._table, self._pool, self._limit = table, Pool(table), trials
        self._distributions = {column.name: _distribution(column) for column in table.columns}
        self._trials: dict[int, optuna.Trial] = {}
        self._steps: Counter[int] = Counter()

    def next_row(self, now: float) -> int | None:
        if len(self._trials) == self._limit:
            return None
        proposal = self._study.ask(self._distributions)
        row = self._pool.take([proposal.params[name] for name in self._distributions])
        # The sampler learns from the values that were really trained, as ours does.
        self._study.tell(proposal, state=TrialState.FAIL)
        codes = zip(self._table.columns, self._table.codes[row].tolist(), strict=True)
        self._study.enqueue_trial({column.name: int(code) if column.levels else code for column, code in codes})
        self._trials[row] = self._study.ask(self._distributions)
        return row

    def report(self, row: int, loss: float, cost: float, now: float) -> bool:
        self._steps[row] += 1
        if math.isnan(loss):  # Kinder than Ray, which would train it to the end and never tell the sampler.
            self._study.tell(self._trials[row], math.inf)
            return False
        if self._steps[row] == self._table.steps or (self._rule and self._rule.stops(self._steps[row], loss)):
            self._study.tell(self._trials[row], loss)
            return False
        return True


def _distribution(column: Column) -> BaseDistribution:
    if column.levels is None:
        return FloatDistribution(0, 1)
    return IntDistribution(0, column.levels - 1) if column.ordered else CategoricalDistribution(range(column.levels))
