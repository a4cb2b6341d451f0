"""What each MLflow run should hold, worked out from the ledger alone."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

from hpo.domain.hyperparameter import show_config
from hpo.domain.ranking import Ranking
from hpo.domain.record import SweepRecord, SweepState
from hpo.domain.trial import BROKEN, Trial, TrialState
from hpo.results.progress import best_so_far

_CURVES = ("train_loss", "val_loss", "val_accuracy", "val_balanced_accuracy", "val_f1", "images_per_second")
_SWEEP_STATUS = {SweepState.RUNNING: "RUNNING", SweepState.INTERRUPTED: "KILLED", SweepState.FAILED: "FAILED"}

Point = tuple[str, int, float, float]
"""(metric, step, value, Unix time)"""


@dataclass(frozen=True)
class RunContent:
    name: str
    status: str
    started_at: float
    params: dict[str, str]
    tags: dict[str, str]
    points: list[Point]
    texts: dict[str, str] = field(default_factory=dict)
    """Small artifacts, by file name."""


def of_trial(trial: Trial, sweep: SweepRecord, sweep_name: str) -> RunContent:
    metric, history = sweep.metric, trial.history
    points: list[Point] = [(name, r.epoch, getattr(r, name), r.finished_at) for r in history for name in _CURVES]
    if history and trial.replica_of is None:
        scores = accumulate((getattr(r, metric.name) for r in history), max if metric.maximize else min)
        points += [("score", r.epoch, score, r.finished_at) for r, score in zip(history, scores, strict=True)]
        if trial.state in BROKEN:  # MLflow sorts by a metric's last value, and puts NaN at the end.
            points.append(("score", len(history) + 1, math.nan, history[-1].finished_at))
    if history and trial.num_parameters is not None:
        points.append(("num_parameters", 0, trial.num_parameters, history[0].finished_at))
    if trial.test:
        points.append(("test_accuracy", 0, trial.test.accuracy, history[-1].finished_at))

    tags = {"state": str(trial.state), "in_space": str(trial.in_space).lower()}
    if trial.error:
        tags["error"] = trial.error.strip().splitlines()[-1][:1000]
    name = f"{sweep_name}-{trial.number:03d}"
    if trial.replica_of is not None:
        name, tags["replica_of"] = f"{name} (confirms {trial.replica_of:03d})", str(trial.replica_of)
    return RunContent(
        name,
        "RUNNING" if trial.state is TrialState.RUNNING else "FAILED" if trial.state in BROKEN else "FINISHED",
        trial.created_at,
        {name: str(value) for name, value in trial.params.items()},
        tags,
        points,
        {"error.txt": trial.error} if trial.error else {},
    )


def of_sweep(sweep: SweepRecord, ranking: Ranking, name: str, sweep_file: str) -> RunContent:
    # The step is compute: seconds of training, summed over all trials.
    by_second = {round(step.seconds): step for step in best_so_far(ranking.leaderboard, sweep.metric)}
    points: list[Point] = [("best_score", second, step.value, step.at) for second, step in by_second.items()]
    tags = {
        "state": str(sweep.state),
        "metric": sweep.metric.name,
        "data": sweep.data.description,
        "data_fingerprint": sweep.data.fingerprint,
        **{f"version.{library}": version for library, version in sweep.versions.items()},
    }
    if (winner := ranking.winner) is not None:
        tags |= {"best_trial": str(winner.number), "best_params": show_config(winner.params)[:5000]}
        if winner.test:
            at, score = winner.history[-1].finished_at, sweep.metric.score(winner)
            assert score is not None
            # A larger budget may find another winner, whose values must then be the latest.
            points += [("test_accuracy", len(ranking.trials), winner.test.accuracy, at)]
            points += [(f"best_{sweep.metric.name}", len(ranking.trials), score, at)]
    status = _SWEEP_STATUS.get(sweep.state, "FINISHED")
    return RunContent(name, status, sweep.created_at, {}, tags, points, {"sweep.yaml": sweep_file})
