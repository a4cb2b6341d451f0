"""Simulated workers that train rows of a table, a step at a time, as a search tells them."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from experiments.search.replaying.table import Table

CAP = 60.0
"""A search that has not reached the target after this many full trainings counts as this many."""
_RESTART_SEEDS = 1_000_003


class Search(Protocol):
    """Time is counted in average full trainings."""

    def next_row(self, now: float) -> int | None:
        """The row that a free worker is to start or continue, or None if there is none for now."""

    def report(self, row: int, loss: float, cost: float, now: float) -> bool:
        """Takes the result of the row's next step, NaN if it broke. Returns whether the worker stays with it."""


@dataclass(frozen=True)
class Result:
    compute: float
    """Summed over the workers, in average full trainings."""
    reached: bool
    share_ahead: float
    """How much of the table is better than the best row that was trained in full."""


def simulate(table: Table, search: Search, workers: int, *, budget: float, target: float = -math.inf) -> Result:
    """Ends when any step reaches `target`, when `budget` is spent, or when the search has nothing left to do."""
    running: list[tuple[float, int]] = []
    steps_done = [0] * len(table.costs)
    now = compute = 0.0
    best, reached = math.inf, False
    while not reached and compute < budget:
        while len(running) < workers and (row := search.next_row(now)) is not None:
            heapq.heappush(running, (now + table.costs[row], row))
        if not running:
            break
        compute += len(running) * (running[0][0] - now)
        now, row = heapq.heappop(running)
        loss = float(table.losses[row, steps_done[row]])
        steps_done[row] += 1
        reached = loss <= target
        if steps_done[row] == table.steps and not math.isnan(loss):
            best = min(best, table.bests[row])
        if search.report(row, loss, float(table.costs[row]), now):
            heapq.heappush(running, (now + table.costs[row], row))
    return Result(float(compute), reached, float((table.bests < best).mean()))


def compute_to_target(table: Table, begin: Callable[[int], Search], seed: int, workers: int, target: float) -> float:
    """A search that uses up the table without reaching the target begins again, and its cost runs on."""
    compute = 0.0
    while compute < CAP:
        result = simulate(table, begin(seed), workers, budget=CAP - compute, target=target)
        compute += result.compute
        if result.reached:
            break
        seed += _RESTART_SEEDS
    return min(compute, CAP)
