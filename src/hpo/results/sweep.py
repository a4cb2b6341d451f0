"""A sweep as its users read it, from Python or as JSON."""

import html
import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from hpo.core.formatting import show, show_score
from hpo.core.intervals import score_intervals
from hpo.core.trial import Result, Trial, TrialState
from hpo.results.snapshot import Snapshot
from hpo.storage.folder import (
    StrPath,
    embedded_uri,
    files_folder,
    find_sweep,
)

if TYPE_CHECKING:
    import optuna
    import pandas

_MEASUREMENTS = ("num_parameters", "flops", "latency_ms")
_ROWS_IN_A_NOTEBOOK = 15


@dataclass(frozen=True)
class TrialResult:
    """One trial. Its attributes are named as the keys of `hpo status --json`."""

    number: int
    state: str
    value: float | None
    """The metric at its best epoch so far. A trial that diverged or failed has none."""
    params: dict[str, Any]
    history: list[dict[str, Any]] = field(repr=False)
    """For each result: `epoch`, `seconds`, `finished_at`, and the metrics under their own names."""
    epochs: int | None
    """The length of a full trial. None with `epochs: auto`, and for a function that runs until it returns."""
    num_parameters: int | None
    flops: int | None = field(repr=False)
    latency_ms: float | None = field(repr=False)
    in_space: bool
    error: str | None = field(repr=False)
    mlflow_run_id: str | None
    parent: int | None = field(repr=False)
    """The trial from whose checkpoint it started, under `hpo add --from`."""
    user_attrs: dict[str, Any] = field(repr=False)
    """What an Optuna objective has noted with `set_user_attr`."""


@dataclass(frozen=True)
class Best(TrialResult):
    """The best trial of a sweep."""

    provisional: bool
    """True until some trial has been trained in full, or the time budget has ended."""
    checkpoint: str | None
    """The path of the best weights or, for a function, of the folder that it saved."""
    files: str | None
    """The folder in which a function or a command worked, if it left any files."""
    test_accuracy: float | None
    test_interval: tuple[float, float] | None
    """The 95% interval of that accuracy, for the chance in the choice of test images and their groups."""
    test_intervals: dict[str, tuple[float, float]] | None
    """Those of the other headline metrics too, by their names in `test_metrics`."""
    test_metrics: dict[str, float] | None
    """Every score on the test split, by the name of its `val_` counterpart less that prefix."""
    confirmation: dict[str, float | None] | None
    """With `confirm` or `data.folds`: the seeds, folds, val_mean, val_std, test_mean and test_std of its repeats."""


class Sweep:
    """A sweep's results at the moment when it was opened. Get one from `hpo.run` or `hpo.open_sweep`.

    Args:
        folder: The sweep's folder.

    Attributes:
        name: The name of that folder.
        metric: The name of the metric that chooses the winner. A Pareto search has further `objectives`.
        classes: The names of the classes. Empty for a sweep of your own function.
        tracking_uri: Where MLflow has the sweep's runs.
        snapshot: The ledger's own records, for hpo's use. They may change from one release to the next.

    Example:
        >>> sweep = hpo.open_sweep("runs/vit")
        >>> sweep.state, len(sweep.trials), sweep.best.params["depth"]
        ('finished', 16, 3)
    """

    def __init__(self, folder: Path) -> None:
        self.snapshot = Snapshot(folder)
        self.folder = folder
        self.name = folder.name
        self.metric = self.snapshot.record.metric.name
        self.objectives = [objective.name for objective in self.snapshot.record.objectives]
        self.classes: list[str] = self.snapshot.record.task.details.get("classes", [])
        self.tracking_uri: str = self.snapshot.record.settings.tracking.uri or embedded_uri(folder.parent)

    def __repr__(self) -> str:
        return f"<Sweep {self.name!r}: {self.state}, {len(self.trials)} trials>"

    def _repr_html_(self) -> str:
        """What a notebook shows: the result in words, any warnings, and the top of the leaderboard."""
        from hpo.results.headline import headline

        texts = [f"{self.name}: {self.state}. {' '.join(headline(self.snapshot))}", *self.warnings]
        board = self.to_dataframe().rename(columns={"value": self.metric}).head(_ROWS_IN_A_NOTEBOOK)
        fixed = [
            f"params.{name}" for name in self.snapshot.record.settings.parameters.keys() - self.snapshot.record.varied
        ]
        board = board.drop(columns=["in_space", *fixed], errors="ignore").dropna(axis=1, how="all")
        board = board.rename(columns=lambda name: name.removeprefix("params."))
        table: str = (
            board.astype(object)
            .where(board.notna(), "")
            .map(lambda value: show_score(value) if isinstance(value, float) else show(value))
            .to_html(index=False, border=0)
        )
        return "".join(f"<p>{html.escape(text)}</p>" for text in texts) + table

    def __fspath__(self) -> str:
        """A sweep can be given wherever its folder can."""
        return str(self.folder)

    @property
    def state(self) -> str:
        """`running`, `interrupted`, `finished` or `failed`."""
        return str(self.snapshot.state)

    @cached_property
    def trials(self) -> list[TrialResult]:
        """The searched trials, by number."""
        return [TrialResult(**self._fields(trial)) for trial in self.snapshot.trials if trial.replica_of is None]

    @cached_property
    def best(self) -> Best | None:
        """The winner or, until there is one, the leader."""
        if (trial := self.snapshot.ranking.leader) is None:
            return None
        files = files_folder(self.folder, trial.number)
        return Best(
            **self._fields(trial),
            provisional=self.snapshot.ranking.winner is None
            or (trial.state is not TrialState.COMPLETED and self.state != "finished"),
            checkpoint=self._checkpoint(trial),
            files=str(files) if any(files.glob("*")) else None,
            test_accuracy=_test_accuracy(trial),
            test_interval=score_intervals(trial.test)["accuracy"] if trial.test else None,
            test_intervals=score_intervals(trial.test) if trial.test else None,
            test_metrics=dict(trial.test.metrics) if trial.test else None,
            confirmation=self._confirmation(trial),
        )

    @cached_property
    def front(self) -> list[TrialResult]:
        """In a Pareto search, the trials that can win and that no other matches in every objective, best first."""
        return [TrialResult(**self._fields(trial)) for trial in self.snapshot.ranking.front]

    @property
    def warnings(self) -> list[str]:
        """What a reader of the best trial's scores should know, such as that some images have copies."""
        return self.snapshot.warnings_of()

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each trial, best first, with its score and a column `params.NAME` for each parameter.

        Example:
            >>> sweep.to_dataframe().plot.scatter("params.lr", "value", logx=True)
        """
        import pandas

        return pandas.DataFrame(self.to_rows())

    def to_optuna(self) -> "optuna.Study":
        """An in-memory study for Optuna's plots, in which trials that were not trained in full are pruned.

        Example:
            >>> optuna.visualization.plot_slice(sweep.to_optuna()).show()
        """
        from hpo.results.study import to_study

        return to_study(self.snapshot.record, [trial for trial in self.snapshot.trials if trial.replica_of is None])

    def to_json(self) -> dict[str, Any]:
        """What `hpo status --json` prints, as plain dicts and lists.

        Example:
            >>> sweep.to_json()["best"]["params"]
        """
        replicas = [trial for trial in self.snapshot.trials if trial.replica_of is not None]
        return {
            **{
                name: getattr(self, name)
                for name in ("name", "state", "metric", "objectives", "tracking_uri", "classes")
            },
            "folder": str(self.folder),
            "seconds": self.snapshot.record.seconds,
            "budget": asdict(self.snapshot.budget),
            "error": self.snapshot.record.error,
            "warnings": self.warnings,
            "mlflow_run_id": self.snapshot.record.mlflow_run_id,
            "best": self.best and asdict(self.best),
            "front": [
                self._other_objectives(self.snapshot.trials[t.number])
                | {name: getattr(t, name) for name in ("number", "value", "params")}
                | {"checkpoint": self._checkpoint(self.snapshot.trials[t.number])}
                for t in self.front
            ],
            "trials": [vars(trial) for trial in self.trials],
            "replicas": [
                {**self._fields(t), "replica_of": t.replica_of, "fold": t.fold, "test_accuracy": _test_accuracy(t)}
                for t in replicas
            ],
        }

    def to_rows(self) -> list[dict[str, Any]]:
        """The rows of `to_dataframe` and `hpo status --csv`, for use without pandas.

        Example:
            >>> [row["value"] for row in sweep.to_rows()]
        """
        names = list(dict.fromkeys(name for trial in self.snapshot.trials for name in trial.params))
        front = {trial.number for trial in self.snapshot.ranking.front}
        return [
            {
                "number": trial.number,
                "state": str(trial.state),
                "value": self.snapshot.record.metric.score(trial),
                "epochs_done": trial.epochs_done,
                "num_parameters": trial.measurements.get("num_parameters"),
                **self._other_objectives(trial),
                **({"on_front": trial.number in front} if self.snapshot.ranking.is_pareto else {}),
                "seconds": round(trial.seconds, 2),
                "test_accuracy": _test_accuracy(trial),
                "in_space": trial.in_space,
                **{f"params.{name}": trial.params.get(name) for name in names},
            }
            for trial in self.snapshot.ranking.leaderboard
        ]

    def _fields(self, trial: Trial) -> dict[str, Any]:
        return {
            "number": trial.number,
            "state": str(trial.state),
            "value": self.snapshot.record.metric.score(trial),
            "params": dict(trial.params),
            "history": list(map(_flat, trial.history)),
            "epochs": trial.epochs if trial.epochs < math.inf else None,
            **{name: trial.measurements.get(name) for name in _MEASUREMENTS},
            **{name: getattr(trial, name) for name in ("in_space", "error", "mlflow_run_id")},
            "parent": trial.parent and trial.parent.trial,
            "user_attrs": dict(trial.suggestions.user_attrs) if trial.suggestions else {},
        }

    def _other_objectives(self, trial: Trial) -> dict[str, float | None]:
        values = self.snapshot.ranking.values(trial)
        return {name: trial.measurements.get(name, values[name]) for name in self.objectives[1:]}

    def _checkpoint(self, trial: Trial) -> str | None:
        weights = self.snapshot.checkpoints.best_weights(trial, verify=False)
        return str(weights) if weights else None

    def _confirmation(self, trial: Trial) -> dict[str, float | None] | None:
        if not (self.snapshot.ranking.confirmed and (scores := self.snapshot.ranking.replica_scores(trial))):
            return None
        tested = [replica.test.metrics["accuracy"] for replica in self.snapshot.ranking.replicas(trial) if replica.test]
        return {
            "seeds": len(scores),
            "folds": self.snapshot.ranking.folds,
            "val_mean": fmean(scores),
            "val_std": stdev(scores) if len(scores) > 1 else None,
            "test_mean": fmean(tested) if tested else None,
            "test_std": stdev(tested) if len(tested) > 1 else None,
        }


def open_sweep(folder: StrPath) -> Sweep:
    """Opens a sweep, which may still be running, without changing it.

    Args:
        folder: The sweep's folder, or its name in the output folder.

    Example:
        >>> hpo.open_sweep("runs/vit").to_dataframe().head()
    """
    return Sweep(find_sweep(folder))


def _flat(result: Result) -> dict[str, Any]:
    """A result as one mapping. Where a function reports one of hpo's own names, such as `epoch`, its value stands."""
    return {"epoch": result.epoch, "seconds": result.seconds, "finished_at": result.finished_at, **result.metrics}


def _test_accuracy(trial: Trial) -> float | None:
    return trial.test.metrics.get("accuracy") if trial.test else None
