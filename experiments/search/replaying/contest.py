"""One run of one method on one table, and a store that saves repeating the peers' runs."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import optuna

from experiments.search.replaying.ours import Ours
from experiments.search.replaying.peers import Stock
from experiments.search.replaying.simulation import CAP, Search, compute_to_target, simulate
from experiments.search.replaying.table import Table
from hpo.search.samplers.warm_start import select_warm_start_trials
from hpo.storage.records import WarmStartTrial

STOCK = {"grace_1_factor_4": (1, 4), "grace_4_factor_3": (4, 3)}
PEERS = {"random": None, **STOCK}
_EARLIER_TRAININGS = 10
"""The budget of the sweep that a warm start learns from."""


@dataclass(frozen=True)
class Rules:
    top: float
    trials: int | None
    budget: float | None
    """With this or `trials`, a run lasts until it is spent, and is judged by its winner."""

    @property
    def to_target(self) -> bool:
        return self.trials is None and self.budget is None

    def play(self, table: Table, begin, seed: int, workers: int) -> list[float]:
        """The compute and, after a fixed budget, the share of the table that is better than the winner."""
        if self.to_target:
            return [compute_to_target(table, begin, seed, workers, table.target(self.top)), 0]
        result = simulate(table, begin(seed), workers, budget=self.budget or math.inf)
        return [result.compute, result.share_ahead]

    def trials_on(self, table: Table) -> int:
        return min(self.trials or math.inf, len(table.costs))


def run_ours(
    table: Table, rules: Rules, seed: int, workers: int, search: dict[str, str], earlier: Table | None
) -> list[float]:
    compute = CAP if rules.to_target else rules.budget
    warm_start = _warm_start(earlier, seed) if earlier else ()

    def begin(seed: int) -> Search:
        time = compute and compute / workers
        return Ours(
            table, seed, rules.trials_on(table), workers=workers, time=time, search=search, warm_start=warm_start
        )

    return rules.play(table, begin, seed, workers)


def run_peer(name: str, table: Table, rules: Rules, seed: int, workers: int, cache: Path | None) -> list[float]:
    file = cache and cache / f"{_fingerprint(table, name, rules, seed, workers)}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    result = rules.play(table, lambda seed: Stock(table, seed, rules.trials_on(table), PEERS[name]), seed, workers)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result))
    return result


def _warm_start(table: Table, seed: int) -> Sequence[WarmStartTrial]:
    # On a seed of its own, so that the two sweeps do not begin with the same draws.
    sweep = Ours(table, 2**31 + seed, len(table.costs), workers=1, time=_EARLIER_TRAININGS, search={})
    simulate(table, sweep, 1, budget=_EARLIER_TRAININGS)
    return select_warm_start_trials(sweep.trials, sweep.scheduler.metric, sweep.space.varied)


def _fingerprint(table: Table, *conditions: object) -> str:
    digest = hashlib.sha256(repr((table.columns, conditions, optuna.__version__)).encode())
    for array in (table.codes, table.losses, table.costs):
        digest.update(array.tobytes())
    for module in ("peers.py", "simulation.py", "table.py"):
        digest.update(Path(__file__).with_name(module).read_bytes())
    return digest.hexdigest()
