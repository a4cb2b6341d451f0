"""A sweep as its users read it, from Python or as JSON."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from hpo.core.errors import InputError, NoResultError
from hpo.core.formatting import duration, show_epochs
from hpo.core.trial import Result, Trial, TrialState
from hpo.results.warnings import score_warnings
from hpo.storage.folder import (
    BACKBONES,
    BUILDERS,
    LEDGER,
    SPLIT,
    StrPath,
    embedded_uri,
    find_sweep,
    is_held,
    output_folder,
)
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState
from hpo.user_code.source_code import CODE

if TYPE_CHECKING:
    import optuna
    import pandas

_MEASUREMENTS = ("num_parameters", "flops", "latency_ms")
_COPY_TRIES = 5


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


@dataclass(frozen=True)
class Best(TrialResult):
    """The best trial of a sweep."""

    provisional: bool
    """True until some trial has been trained in full, or the time budget has ended."""
    checkpoint: str | None
    """The path of the best weights or, for a function, of the folder that it saved."""
    test_accuracy: float | None
    test_interval: tuple[float, float] | None
    """The 95% Wilson interval, for the chance in the choice of test images."""
    test_metrics: dict[str, float] | None
    """Every score on the test split, by the name of its `val_` counterpart less that prefix."""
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
        self._checkpoints = ledger.checkpoints
        self.folder = folder
        self.name = folder.name
        self.metric = self._record.metric.name
        self.objectives = [objective.name for objective in self._record.objectives]
        self.classes: list[str] = self._record.task.details.get("classes", [])
        self.tracking_uri: str = self._record.settings.tracking.uri or embedded_uri(folder.parent)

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
            provisional=self._ranking.winner is None
            or (trial.state is not TrialState.COMPLETED and self.state != "finished"),
            checkpoint=self._checkpoint(trial),
            test_accuracy=_test_accuracy(trial),
            test_interval=wilson_interval(trial.test.metrics["accuracy"], trial.test.samples) if trial.test else None,
            test_metrics=dict(trial.test.metrics) if trial.test else None,
            confirmation=self._confirmation(trial),
        )

    @cached_property
    def front(self) -> list[TrialResult]:
        """In a Pareto search, the trials that can win and that no other matches in every objective, best first."""
        return [TrialResult(**self._fields(trial)) for trial in self._ranking.front]

    @property
    def warnings(self) -> list[str]:
        """What a reader of the best trial's scores should know, such as that some images have copies."""
        return self._score_warnings()

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each trial, best first."""
        import pandas

        return pandas.DataFrame(self._rows())

    def to_optuna(self) -> "optuna.Study":
        """An in-memory study for Optuna's plots, in which trials that were not trained in full are pruned."""
        from hpo.results.study import to_study

        return to_study(self._record, [trial for trial in self._trials if trial.replica_of is None])

    def _more_time(self) -> str | None:
        """Why a larger time budget would have helped, if a finished sweep gives grounds to think so."""
        winner = self._ranking.winner
        if winner is None or self.state != "finished" or not self._record.unfinished_can_win:
            return None
        metric, target = self._record.metric, self._record.settings.budget.target
        if winner.state is not TrialState.PAUSED or (target and metric.trial_loss(winner) <= metric.loss(target)):
            return None
        if not winner.has_auto_epochs:
            rest = (winner.epochs / winner.epochs_done - 1) * winner.training_seconds
            needs = f", and needs about {duration(rest)} more" if rest < math.inf else ""
            return f"the winner has trained {show_epochs(winner.epochs_done, winner.epochs)} epochs{needs}"
        best = metric.best_result(winner.history)
        return "the winner was still improving" if best and best.epoch >= 2 / 3 * winner.epochs_done else None

    def _score_warnings(self, number: int | None = None) -> list[str]:
        """Reasons to doubt the scores of a trial, by default the leader."""
        return score_warnings(self._record, self._ranking.leader if number is None else self._trials[number])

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
            "warnings": self.warnings,
            "mlflow_run_id": self._record.mlflow_run_id,
            "best": self.best and asdict(self.best),
            "front": [
                self._other_objectives(self._trials[t.number])
                | {name: getattr(t, name) for name in ("number", "value", "params")}
                | {"checkpoint": self._checkpoint(self._trials[t.number])}
                for t in self.front
            ],
            "trials": [vars(trial) for trial in self.trials],
            "replicas": [
                {**self._fields(t), "replica_of": t.replica_of, "test_accuracy": _test_accuracy(t)} for t in replicas
            ],
        }

    def _rows(self) -> list[dict[str, Any]]:
        names = list(dict.fromkeys(name for trial in self._trials for name in trial.params))
        front = {trial.number for trial in self._ranking.front}
        return [
            {
                "number": trial.number,
                "state": str(trial.state),
                "value": self._record.metric.score(trial),
                "epochs_done": trial.epochs_done,
                "num_parameters": trial.measurements.get("num_parameters"),
                **self._other_objectives(trial),
                **({"on_front": trial.number in front} if self._ranking.is_pareto else {}),
                "seconds": round(trial.seconds, 2),
                "test_accuracy": _test_accuracy(trial),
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
            "history": list(map(_flat, trial.history)),
            "epochs": trial.epochs if trial.epochs < math.inf else None,
            **{name: trial.measurements.get(name) for name in _MEASUREMENTS},
            **{name: getattr(trial, name) for name in ("in_space", "error", "mlflow_run_id")},
        }

    def _other_objectives(self, trial: Trial) -> dict[str, float | None]:
        values = self._ranking.values(trial)
        return {name: trial.measurements.get(name, values[name]) for name in self.objectives[1:]}

    def _checkpoint(self, trial: Trial) -> str | None:
        weights = self._checkpoints.best_weights(trial, verify=False)
        return str(weights) if weights else None

    def _confirmation(self, trial: Trial) -> dict[str, float | None] | None:
        if not (self._ranking.confirmed and (scores := self._ranking.replica_scores(trial))):
            return None
        tested = [replica.test.metrics["accuracy"] for replica in self._ranking.replicas(trial) if replica.test]
        return {
            "seeds": len(scores),
            "val_mean": fmean(scores),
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


def is_sweep(place: StrPath) -> bool:
    """Whether `place` is a sweep's folder, or else names nothing on disk but a sweep in the output folder."""
    path = Path(place).expanduser()
    return ((path if path.exists() else output_folder() / place) / LEDGER).is_file()


@contextmanager
def found_checkpoint(place: StrPath, number: int | None) -> Iterator[tuple[str, Path]]:
    """Yields the kind of a sweep's task, and the verified best checkpoint of its leader, or else of trial `number`.

    A running sweep deletes weights as soon as better ones arrive, so the checkpoint of such a sweep is a copy that
    lasts until the block ends.
    """
    folder = find_sweep(place)
    if not is_held(folder):
        yield find_checkpoint(place, number)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for tries_left in reversed(range(_COPY_TRIES)):
            try:
                kind, checkpoint = find_checkpoint(place, number)
                copy = Path(scratch, str(tries_left), checkpoint.relative_to(folder))
                copy.parent.mkdir(parents=True)
                (shutil.copytree if checkpoint.is_dir() else shutil.copyfile)(checkpoint, copy)
                for shared in (CODE, BUILDERS, BACKBONES, SPLIT, LEDGER):
                    Path(scratch, str(tries_left), shared).symlink_to(folder / shared)
                break
            except (FileNotFoundError, shutil.Error, NoResultError):
                if not tries_left:
                    raise
        yield kind, copy


def find_checkpoint(place: StrPath, number: int | None) -> tuple[str, Path]:
    """What `found_checkpoint` yields, in the sweep's own folder."""
    ledger = Ledger(find_sweep(place))
    if number is not None and not 0 <= number < len(ledger.trials):
        raise InputError(f"There is no trial {number}. `hpo status {place}` lists them.")
    chosen = ledger.sweep.rank(ledger.trials).leader if number is None else ledger.trials[number]
    if chosen is None:
        advice = "Try again once one has." if is_held(ledger.folder) else "`hpo run` continues it."
        raise NoResultError(f"{place} has no model yet, since no trial has a score. {advice}")
    if chosen.history and ledger.sweep.metric.best_weights(chosen.history) is None:
        raise NoResultError(f"Trial {chosen.number} saved no checkpoint. Pass one to tune.report to have it kept.")
    if (found := ledger.checkpoints.best_weights(chosen)) is None:
        advice = (
            "`hpo run` trains the winner again." if number is None else "Only the best `keep_checkpoints` are kept."
        )
        raise NoResultError(f"The weights of trial {chosen.number} are gone or damaged. {advice}")
    return ledger.sweep.task.kind, found


def _flat(result: Result) -> dict[str, Any]:
    """A result as one mapping. Where a function reports one of hpo's own names, such as `epoch`, its value stands."""
    return {"epoch": result.epoch, "seconds": result.seconds, "finished_at": result.finished_at, **result.metrics}


def _test_accuracy(trial: Trial) -> float | None:
    return trial.test.metrics.get("accuracy") if trial.test else None


def wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    z = 1.959964
    centre = proportion + z**2 / (2 * count)
    reach = z * math.sqrt(proportion * (1 - proportion) / count + z**2 / (4 * count**2))
    return (centre - reach) / (1 + z**2 / count), (centre + reach) / (1 + z**2 / count)
