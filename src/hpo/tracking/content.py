"""What each MLflow run should hold, worked out from the ledger alone."""

import math
import re
import struct
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hpo.core.formatting import show_config
from hpo.core.hashing import digest
from hpo.core.intervals import headline_metrics
from hpo.core.ranking import Ranking, best_so_far, leaderboard_key
from hpo.core.tracebacks import first_line
from hpo.core.trial import BROKEN, Trial, TrialState
from hpo.results.budget import BudgetUse
from hpo.results.warnings import score_warnings
from hpo.storage.records import SweepRecord, SweepState

SWEEP_TAG, KEY_TAG = "hpo.sweep_id", "hpo.trial"
"""These two identify a run. The key is the trial's number, or PARENT."""
PARENT = "sweep"
CHECKPOINT, CHECKPOINT_TAG = "checkpoint", "hpo.checkpoint_epoch"
UPLOADING = "uploading"
BEST_TRIAL_TAG, TASK_TAG = "best_trial", "hpo.task"
METRIC_TAG, DATA_FINGERPRINT_TAG = "metric", "data_fingerprint"

_SWEEP_STATUS = {SweepState.RUNNING: "RUNNING", SweepState.INTERRUPTED: "KILLED", SweepState.FAILED: "FAILED"}

MetricPoint = tuple[str, int, float, float]
"""(metric, step, value, Unix time)"""
ORDER_TAG = "hpo.order"
"""Sorts runs as the leaderboard does, ties included. A rank would have to be sent again with every new leader."""


@dataclass(frozen=True)
class RunContent:
    name: str
    status: str
    started_at: float
    ended_at: float
    params: dict[str, str]
    tags: dict[str, str | None]
    """None removes a tag that no longer holds."""
    points: list[MetricPoint]
    summary: dict[str, float]
    """The values that MLflow is to show for these metrics, whatever it was sent before."""
    result_times: Sequence[float] = ()
    """When each of a trial's results was finished. They tell whether it has started again since it was last sent."""


@dataclass(frozen=True)
class ModelContent:
    name: str
    params: dict[str, str]
    metrics: dict[str, float]


def of_trial(trial: Trial, sweep: SweepRecord, sweep_name: str, *, on_front: bool, is_winner: bool) -> RunContent:
    metric, history = sweep.metric, trial.history
    points: list[MetricPoint] = []  # `score` goes first, since MLflow's Compare page starts with a run's first metric.
    summary = {**trial.measurements, **_test_metrics(trial, sweep)}
    if history and trial.replica_of is None and trial.is_eligible:
        name, score = score_name([trial]), metric.ranked_score(trial)
        best = history[0]
        for step, result in enumerate(history, start=1):
            best = metric.best_result((best, result)) or best
            points.append((name, step, metric.ranked_value(best), result.finished_at))
        if score is None:  # MLflow sorts by a metric's last value, and puts NaN at the end.
            points.append((name, len(history) + 1, math.nan, history[-1].finished_at))
        summary[name] = math.nan if score is None else score
    names = _distinct_names(name for result in history for name in result.metrics)
    points += [
        (names[name], step, float(value), result.finished_at)
        for step, result in enumerate(history, start=1)
        for name, value in result.metrics.items()
        if type(value) in (int, float) and abs(value) <= sys.float_info.max
    ]
    if any(result.epoch != step for step, result in enumerate(history, start=1)):  # MLflow's steps are whole numbers.
        points += [("epoch", step, result.epoch, result.finished_at) for step, result in enumerate(history, start=1)]
    tags = {
        "state": trial.shown_state,
        ORDER_TAG: _as_sortable_text([trial.replica_of is not None, *leaderboard_key(trial, sweep.objectives)]),
        "winner": "true" if is_winner else None,
        TASK_TAG: sweep.task.kind,
        "pareto_front": "true" if on_front else None,
        "in_space": None if trial.in_space else "false",
        "error": _storable(first_line(trial.error))[:1000] if trial.error else None,
        "warnings": _warnings(sweep, trial),
        "parent_trial": str(trial.parent.trial) if trial.parent else None,
    }
    for attribute, value in trial.suggestions.user_attrs.items() if trial.suggestions else ():
        tags[mlflow_name(f"user_attrs.{attribute}")] = _storable(str(value))
    name = f"{sweep_name}-{trial.number:03d}"
    if trial.parent is not None and trial.replica_of is None:
        name += f" (from {trial.parent.trial:03d})"
    if trial.replica_of is not None:
        name, tags["replica_of"] = f"{name} (confirms {trial.replica_of:03d})", str(trial.replica_of)
        tags["fold"] = None if trial.fold is None else f"{trial.fold + 1} of {trial.folds}"
    return RunContent(
        name,
        "RUNNING" if trial.state is TrialState.RUNNING else "FAILED" if trial.state in BROKEN else "FINISHED",
        trial.created_at,
        _last_activity(trial),
        _params(trial),
        tags,
        points,
        summary,
        [result.finished_at for result in history],
    )


def of_sweep(sweep: SweepRecord, ranking: Ranking, name: str) -> RunContent:
    # The step is compute: seconds of training, summed over all trials.
    steps = best_so_far(ranking)
    points: list[MetricPoint] = [("best_score", round(step.seconds), step.value, step.finished_at) for step in steps]
    winner, summary = ranking.winner, {}
    is_final = winner and (winner.test or sweep.state is SweepState.FINISHED)
    if winner and is_final:
        summary = _winners_metrics(winner, sweep)
    if steps:
        summary["best_score"] = steps[-1].value
    subject = "data" if sweep.settings.data else "function"
    fingerprint_tag = DATA_FINGERPRINT_TAG if sweep.settings.data else "function_fingerprint"
    tags = {
        "state": str(sweep.state),
        "budget": str(BudgetUse.of(sweep, ranking.trials)),
        METRIC_TAG: _storable(", ".join(objective.name for objective in sweep.objectives)),
        subject: _storable(sweep.task.description),
        fingerprint_tag: sweep.task.code_digest or sweep.task.fingerprint,
        BEST_TRIAL_TAG: str(winner.number) if winner else None,
        "best_params": _storable(show_config(winner.params))[:5000] if winner else None,
        "error": _storable(sweep.error)[:1000] if sweep.error else None,
        "warnings": _warnings(sweep, ranking.leader),
        **{f"version.{library}": version for library, version in sweep.versions.items()},
    }
    status = _SWEEP_STATUS.get(sweep.state, "FINISHED")
    ended_at = max(map(_last_activity, ranking.trials), default=sweep.created_at)
    return RunContent(name, status, sweep.created_at, ended_at, {}, tags, points, summary)


def text_files(sweep_file: str, trials: Iterable[Trial]) -> dict[str, tuple[str, str]]:
    """The name and the content of the text file that a run has among its artifacts, by the run's key."""
    errors = {str(trial.number): ("error.txt", _storable(trial.error)) for trial in trials if trial.error}
    return {PARENT: ("sweep.yaml", sweep_file), **errors}


def of_model(winner: Trial, sweep: SweepRecord, sweep_name: str) -> ModelContent:
    name = re.sub(r"""[/:.%"']""", "_", f"{sweep_name}-{winner.number:03d}")  # MLflow refuses these in a model's name.
    return ModelContent(name, _params(winner), _winners_metrics(winner, sweep))


def score_name(trials: Iterable[Trial]) -> str:
    """The metric that holds a trial's best value so far. It gives way to a function's own metric of that name."""
    is_taken = any("score" in result.metrics for trial in trials for result in trial.history)
    return "hpo.score" if is_taken else "score"


def mlflow_name(name: str) -> str:
    """A user's name for a metric or a parameter, with `_` for whatever MLflow refuses in one."""
    parts = re.sub(r"[^\w\-. :/]", "_", name[:250]).split("/")
    return "/".join(part if part and not part.startswith("..") and part != "." else f"_{part}" for part in parts)[:250]


def winners_score_name(metric: str) -> str:
    """The metric of a sweep's run that holds the winner's score."""
    return mlflow_name(f"best_{metric}")


def _distinct_names(names: Iterable[str]) -> dict[str, str]:
    """`mlflow_name` of each name. Where two would become the same, one that had to change ends in a digest."""
    changed = {name: mlflow_name(name) for name in dict.fromkeys(names)}
    uses = Counter(changed.values())
    return {
        name: new if new == name or uses[new] == 1 else f"{new[:240]}_{digest(name)[:6]}"
        for name, new in changed.items()
    }


def _storable(text: str) -> str:
    """The text with escapes for what a database refuses: NUL, and the undecodable bytes of a file's name."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _warnings(sweep: SweepRecord, trial: Trial | None) -> str | None:
    return _storable(" ".join(score_warnings(sweep, trial)))[:5000] or None


def _params(trial: Trial) -> dict[str, str]:
    names = _distinct_names(trial.params)
    return {names[name]: _storable(str(value)) for name, value in trial.params.items()}


def _winners_metrics(winner: Trial, sweep: SweepRecord) -> dict[str, float]:
    score = sweep.metric.score(winner)
    return {} if score is None else {winners_score_name(sweep.metric.name): score, **_test_metrics(winner, sweep)}


def _as_sortable_text(numbers: Iterable[float]) -> str:
    """A text that sorts as the numbers do: each double's bits, with those of a negative one inverted."""
    words = []
    for number in numbers:
        (bits,) = struct.unpack(">Q", struct.pack(">d", number + 0.0))  # The sum makes 0.0 of -0.0.
        words.append(f"{bits ^ (2**64 - 1 if number < 0 else 2**63):016x}")
    return "".join(words)


def _test_metrics(trial: Trial, sweep: SweepRecord) -> dict[str, float]:
    if trial.test is None:
        return {}
    names = headline_metrics(trial.test, sweep.metric.name)
    names += ["f1", "auc", "average_precision"] if "thresholds" in trial.test.details else []
    return {f"test_{name}": trial.test.metrics[name] for name in names if name in trial.test.metrics}


def _last_activity(trial: Trial) -> float:
    return trial.history[-1].finished_at if trial.history else trial.created_at
