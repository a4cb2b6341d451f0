"""A sweep as its users read it, from Python or as JSON."""

import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from hpo.core.metric import COSTS
from hpo.core.trial import Trial, TrialState
from hpo.storage.checkpoints import Checkpoints
from hpo.storage.folder import StrPath, embedded_uri, find_sweep, is_held
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState

if TYPE_CHECKING:
    import optuna
    import pandas


@dataclass(frozen=True)
class TrialResult:
    number: int
    state: str
    value: float | None
    """The metric at its best epoch so far. A trial that diverged or failed has none."""
    params: dict[str, Any]
    history: list[dict[str, float]] = field(repr=False)
    epochs: int
    num_parameters: int | None
    flops: int | None = field(repr=False)
    latency_ms: float | None = field(repr=False)
    in_space: bool
    error: str | None = field(repr=False)
    mlflow_run_id: str | None


@dataclass(frozen=True)
class Best(TrialResult):
    provisional: bool
    """True until some trial has been trained in full."""
    checkpoint: str | None
    test_accuracy: float | None
    test_interval: tuple[float, float] | None
    """The 95% Wilson interval, for the chance in the choice of test images."""
    confirmation: dict[str, float | None] | None
    """With `confirm`: seeds, val_mean, test_mean and test_std over the winner's fresh seeds."""


class Sweep:
    """A snapshot of a sweep folder. Open it again to see later results."""

    def __init__(self, folder: Path) -> None:
        running = is_held(folder)
        ledger = Ledger(folder)
        self._record = ledger.sweep
        self._running = self._record.state is SweepState.RUNNING and (running or is_held(folder))
        # A killed driver leaves "running" behind in the ledger.
        self._trials = [
            t.paused_or_completed() if t.state is TrialState.RUNNING and not self._running else t for t in ledger.trials
        ]
        self._ranking = self._record.rank(self._trials)
        self.folder = folder
        self.name = folder.name
        self.metric = self._record.metric.name
        self.objectives = [objective.name for objective in self._record.objectives]
        self.classes = self._record.data.classes
        self.tracking_uri: str = self._record.settings["tracking"]["uri"] or embedded_uri(folder.parent)

    def __repr__(self) -> str:
        return f"<Sweep {self.name!r}: {self.state}, {len(self.trials)} trials>"

    @property
    def state(self) -> str:
        killed = self._record.state is SweepState.RUNNING and not self._running
        return str(SweepState.INTERRUPTED if killed else self._record.state)

    @cached_property
    def trials(self) -> list[TrialResult]:
        """The searched trials, by number."""
        return [TrialResult(**self._fields(trial)) for trial in self._trials if trial.replica_of is None]

    @cached_property
    def best(self) -> Best | None:
        """The winner or, until there is one, the leader."""
        if (trial := self._ranking.leader) is None:
            return None
        return Best(
            **self._fields(trial),
            provisional=self._ranking.winner is None,
            checkpoint=self._checkpoint(trial),
            test_accuracy=trial.test.accuracy if trial.test else None,
            test_interval=wilson_interval(trial.test.accuracy, trial.test.images) if trial.test else None,
            confirmation=self._confirmation(trial),
        )

    @cached_property
    def front(self) -> list[TrialResult]:
        """In a Pareto search, the completed trials that no other matches in every objective, best metric first."""
        return [TrialResult(**self._fields(trial)) for trial in self._ranking.front]

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each trial, best first."""
        import pandas

        return pandas.DataFrame(self._rows())

    def to_optuna(self) -> "optuna.Study":
        """An in-memory study for Optuna's plots, in which trials that were not trained in full are pruned."""
        from hpo.results.study import to_study

        return to_study(self._record, [trial for trial in self._trials if trial.replica_of is None])

    def _as_json(self) -> dict[str, Any]:
        replicas = [trial for trial in self._trials if trial.replica_of is not None]
        return {
            **{
                name: getattr(self, name)
                for name in ("name", "state", "metric", "objectives", "tracking_uri", "classes")
            },
            "folder": str(self.folder),
            "seconds": self._record.seconds,
            "error": self._record.error,
            "mlflow_run_id": self._record.mlflow_run_id,
            "best": self.best and asdict(self.best),
            "front": [
                {name: getattr(t, name) for name in ("number", "value", *self.objectives[1:], "params")}
                | {"checkpoint": self._checkpoint(self._trials[t.number])}
                for t in self.front
            ],
            "trials": [vars(trial) for trial in self.trials],
            "replicas": [
                {**self._fields(t), "replica_of": t.replica_of, "test_accuracy": t.test and t.test.accuracy}
                for t in replicas
            ],
        }

    def _rows(self) -> list[dict[str, Any]]:
        names = list(dict.fromkeys(name for trial in self._trials for name in trial.params))
        costs, front = self.objectives[1:], {trial.number for trial in self._ranking.front}
        return [
            {
                "number": trial.number,
                "state": str(trial.state),
                "value": self._record.metric.score(trial),
                "epochs_done": trial.epochs_done,
                "num_parameters": trial.num_parameters,
                **{name: getattr(trial, name) for name in costs},
                **({"on_front": trial.number in front} if costs else {}),
                "seconds": round(trial.seconds, 2),
                "test_accuracy": trial.test and trial.test.accuracy,
                "in_space": trial.in_space,
                **{f"params.{name}": trial.params.get(name) for name in names},
            }
            for trial in self._ranking.leaderboard
        ]

    def _fields(self, trial: Trial) -> dict[str, Any]:
        return {
            "number": trial.number,
            "state": str(trial.state),
            "value": self._record.metric.score(trial),
            "params": dict(trial.params),
            "history": [dict(vars(result)) for result in trial.history],
            **{name: getattr(trial, name) for name in ("epochs", *COSTS, "in_space", "error", "mlflow_run_id")},
        }

    def _checkpoint(self, trial: Trial) -> str | None:
        weights = Checkpoints(self.folder).best_weights(trial, self._record.metric)
        return str(weights) if weights else None

    def _confirmation(self, trial: Trial) -> dict[str, float | None] | None:
        if not (self._ranking.confirmed and (scores := self._ranking.replica_scores(trial))):
            return None
        tested = [replica.test.accuracy for replica in self._ranking.replicas(trial) if replica.test]
        return {
            "seeds": len(scores),
            "val_mean": fmean(scores),
            "test_mean": fmean(tested) if tested else None,
            "test_std": stdev(tested) if len(tested) > 1 else None,
        }


def open_sweep(folder: StrPath) -> Sweep:
    """Opens a sweep by its folder, or by its name in the output folder. It may still be running."""
    return Sweep(find_sweep(folder))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    z = 1.959964
    centre = share + z**2 / (2 * count)
    reach = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return (centre - reach) / (1 + z**2 / count), (centre + reach) / (1 + z**2 / count)
