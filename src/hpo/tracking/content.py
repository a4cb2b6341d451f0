"""What each MLflow run should hold, worked out from the ledger alone."""

import io
import math
from dataclasses import dataclass, field
from itertools import accumulate

from ruamel.yaml import YAML

from hpo.core.formatting import show_config
from hpo.core.metric import COSTS
from hpo.core.ranking import Ranking, best_so_far
from hpo.core.trial import BROKEN, Trial, TrialState
from hpo.storage.records import SweepRecord, SweepState

SWEEP_TAG, KEY_TAG = "hpo.sweep_id", "hpo.trial"
"""These two identify a run. The key is the trial's number, or PARENT."""
PARENT = "sweep"
CHECKPOINT, CHECKPOINT_TAG = "checkpoint", "hpo.checkpoint_epoch"
UPLOADING = "uploading"
BEST_TRIAL_TAG = "best_trial"

_CURVES = ("train_loss", "val_loss", "val_accuracy", "val_balanced_accuracy", "val_f1", "images_per_second")
_SWEEP_STATUS = {SweepState.RUNNING: "RUNNING", SweepState.INTERRUPTED: "KILLED", SweepState.FAILED: "FAILED"}

MetricPoint = tuple[str, int, float, float]
"""(metric, step, value, Unix time)"""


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
    """Metrics of which only the latest value counts."""
    texts: dict[str, str] = field(default_factory=dict)
    """Small artifacts, by file name."""


def of_trial(trial: Trial, sweep: SweepRecord, sweep_name: str, *, on_front: bool) -> RunContent:
    metric, history = sweep.metric, trial.history
    points: list[MetricPoint] = []  # `score` goes first, since MLflow's Compare page starts with a run's first metric.
    if history and trial.replica_of is None:
        scores = accumulate((getattr(r, metric.name) for r in history), max if metric.maximize else min)
        points += [("score", r.epoch, score, r.finished_at) for r, score in zip(history, scores, strict=True)]
        if trial.state in BROKEN:  # MLflow sorts by a metric's last value, and puts NaN at the end.
            points.append(("score", len(history) + 1, math.nan, history[-1].finished_at))
    points += [(name, r.epoch, getattr(r, name), r.finished_at) for r in history for name in _CURVES]
    summary = {name: getattr(trial, name) for name in COSTS}
    summary["test_accuracy"] = trial.test.accuracy if trial.test else None
    tags = {
        "state": str(trial.state),
        "pareto_front": "true" if on_front else None,
        "in_space": None if trial.in_space else "false",
        "error": trial.error.strip().splitlines()[-1][:1000] if trial.error else None,
    }
    name = f"{sweep_name}-{trial.number:03d}"
    if trial.replica_of is not None:
        name, tags["replica_of"] = f"{name} (confirms {trial.replica_of:03d})", str(trial.replica_of)
    return RunContent(
        name,
        "RUNNING" if trial.state is TrialState.RUNNING else "FAILED" if trial.state in BROKEN else "FINISHED",
        trial.created_at,
        _last_activity(trial),
        {name: str(value) for name, value in trial.params.items()},
        tags,
        points,
        {name: value for name, value in summary.items() if value is not None},
        {"error.txt": trial.error} if trial.error else {},
    )


def of_sweep(sweep: SweepRecord, ranking: Ranking, name: str) -> RunContent:
    # The step is compute: seconds of training, summed over all trials.
    steps = best_so_far(ranking.leaderboard, sweep.metric)
    points: list[MetricPoint] = [("best_score", round(step.seconds), step.value, step.at) for step in steps]
    winner, summary = ranking.winner, {}
    if winner and winner.test and (score := sweep.metric.score(winner)) is not None:
        summary = {f"best_{sweep.metric.name}": score, "test_accuracy": winner.test.accuracy}
    tags = {
        "state": str(sweep.state),
        "metric": ", ".join(objective.name for objective in sweep.objectives),
        "data": sweep.data.description,
        "data_fingerprint": sweep.data.fingerprint,
        BEST_TRIAL_TAG: str(winner.number) if winner else None,
        "best_params": show_config(winner.params)[:5000] if winner else None,
        "error": sweep.error[:1000] if sweep.error else None,
        **{f"version.{library}": version for library, version in sweep.versions.items()},
    }
    YAML().dump(sweep.settings, sweep_file := io.StringIO())
    status = _SWEEP_STATUS.get(sweep.state, "FINISHED")
    ended_at = max(map(_last_activity, ranking.trials), default=sweep.created_at)
    texts = {"sweep.yaml": sweep_file.getvalue()}
    return RunContent(name, status, sweep.created_at, ended_at, {}, tags, points, summary, texts)


def _last_activity(trial: Trial) -> float:
    return trial.history[-1].finished_at if trial.history else trial.created_at
