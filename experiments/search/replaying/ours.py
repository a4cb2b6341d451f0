"""The product's own search, with a table in the place of Ray, the ledger and the training."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.search.replaying.table import Column, Pool, Table
from hpo.config.document import Document
from hpo.config.domains import Choice, Range
from hpo.config.parameters import NO_START, Case, Parameter
from hpo.config.settings import Settings
from hpo.config.space import COMMON, Space
from hpo.core.task import ParameterSchema
from hpo.core.trial import Result, Trial, TrialState
from hpo.search.policy import SchedulerPolicy
from hpo.search.schedulers.decisions import Continue, Start
from hpo.search.schedulers.scheduler import create_scheduler
from hpo.storage.records import WarmStartTrial


class Ours:
    """Like its peers, it sees the columns' ranges, and the loss and time of each step that it has paid for."""

    def __init__(
        self,
        table: Table,
        seed: int,
        trials: int,
        *,
        workers: int,
        time: float | None,
        search: dict[str, str],
        warm_start: Sequence[WarmStartTrial] = (),
        auto_epochs: bool = False,
        policy: SchedulerPolicy | None = None,
    ) -> None:
        """With `auto_epochs`, the trials have `epochs: auto`, and end only where their curves do."""
        settings = Settings(
            name="replay",
            train="table:row",
            metric={"name": "loss", "mode": "min"},
            budget={"trials": trials, "time": time},
            search={**search, "seed": seed},
            parameters={},
        )
        self._table, self._pool, self._workers, self._time = table, Pool(table), workers, time
        self.space = space_of(table, "auto" if auto_epochs else table.steps)
        self.scheduler = create_scheduler(settings, self.space, warm_start, policy=policy)
        self.trials: list[Trial] = []
        self._rows: list[int] = []
        self._jobs: dict[int, tuple[int, float]] = {}
        """By row: the trial, and when it has to stop."""

    def next_row(self, now: float) -> int | None:
        for trial in self.scheduler.evictions(self.trials):
            self.trials[trial.number] = replace(trial, state=TrialState.STOPPED)
        left = None if self._time is None else self._time - now
        decision = self.scheduler.decide(self.trials, seconds_left=left, workers=self._workers)
        if isinstance(decision, Start):
            self._rows.append(row := self._pool.take([decision.point.params[name] for name in self.space.varied]))
            codes = zip(self._table.columns, self._table.codes[row].tolist(), strict=True)
            params = {_name(column): _value(column, code) for column, code in codes}
            self.trials.append(trial := Trial(len(self.trials), params, self.space.complete(params), seed=0))
        elif isinstance(decision, Continue):
            trial = self.trials[decision.trial]
        else:
            return None
        self.trials[trial.number] = replace(
            trial, state=TrialState.RUNNING, target_epoch=decision.until_epoch, target_seconds=decision.until_seconds
        )
        row = self._rows[trial.number]
        self._jobs[row] = trial.number, math.inf if decision.pause_after is None else now + decision.pause_after
        return row

    def report(self, row: int, loss: float, cost: float, now: float) -> bool:
        number, deadline = self._jobs[row]
        trial = self.trials[number]
        if math.isnan(loss):
            self.trials[number] = replace(trial, state=TrialState.DIVERGED)
            return False
        result = Result(trial.epochs_done + 1, {"loss": loss}, seconds=cost, finished_at=now)
        trial = replace(trial, history=(*trial.history, result), done=result.epoch == self._table.steps)
        stays = trial.is_short_of_target and now < deadline and not trial.done
        self.trials[number] = trial if stays else trial.paused_or_completed()
        return stays


def space_of(table: Table, epochs: int | str) -> Space:
    parameters = []
    for column in table.columns:
        name = _name(column)
        domain = Choice(tuple(_value(column, code) for code in range(column.levels))) if column.levels else Range(0, 1)
        parameters.append(Parameter(name, (Case(domain, None, NO_START, ("parameters", name)),)))
    if epochs == "auto":
        parameters.append(Parameter("epochs", (Case(Choice((epochs,)), None, NO_START, ("parameters", "epochs")),)))
    schema = ParameterSchema(dict.fromkeys(parameter.name for parameter in parameters))
    return Space(Document({}, table.name, Path()), tuple(parameters), (), schema, {COMMON: {"epochs": epochs}})


def _name(column: Column) -> str:
    """The prefix keeps a column that is called `epochs` from setting the length of a trial."""
    return f"column {column.name}"


class _Label(int):
    """A code with no order, as a name has none."""


def _value(column: Column, code: float) -> float:
    if column.levels is None:
        return code
    return int(code) if column.ordered else _Label(code)
