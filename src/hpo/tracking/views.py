"""Saved views, so that MLflow's UI opens on a leaderboard and charts in place of a list of names and dates."""

import json
from collections.abc import Sequence
from typing import Any

from hpo.core.trial import Trial
from hpo.storage.records import SweepRecord
from hpo.tracking.content import KEY_TAG, ORDER_TAG, PARENT, mlflow_name, score_name

ALL_SWEEPS = "hpo-sweeps"
TAG_PREFIX = "mlflow.sharedViewState."


def key_of(sweep: SweepRecord) -> str:
    return f"hpo-{sweep.uuid}"


def route(experiment_id: str, key: str) -> str:
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={key}"


def experiment_tags(sweep: SweepRecord, trials: Sequence[Trial], name: str, parent_id: str) -> dict[str, str]:
    """The UI keeps each view as JSON in a tag of the experiment."""
    in_all_trials = [name for name in sweep.varied if all(name in trial.params for trial in trials)]
    in_order = sorted(sweep.varied, key=lambda name: (name != "model", name not in in_all_trials))
    params = [f"params.`{mlflow_name(parameter)}`" for parameter in in_order]
    metric, *costs = (mlflow_name(objective.name) for objective in sweep.objectives)
    score, has_images = score_name(trials), sweep.settings.data is not None
    sizes = [*costs, "num_parameters"] if has_images else costs
    metrics = [f"metrics.`{key}`" for key in dict.fromkeys([score, *sizes, *(["test_accuracy"] if has_images else [])])]
    # The chart leaves out any run that lacks one of its parameters.
    shared = list(map(mlflow_name, in_all_trials))
    charts = [_line(metric), *([_line("train_loss")] if has_images else [])]
    if sizes:
        x, y = ({"key": key, "type": "METRIC"} for key in (sizes[0], score))
        charts.append({"type": "SCATTER", "xaxis": x, "yaxis": y, "runsCountToCompare": 100})
    leaderboard = _state(
        f"tags.`mlflow.parentRunId` = '{parent_id}'",
        [*metrics, "tags.`winner`", "tags.`state`", *params, *(["tags.`pareto_front`"] if costs else [])],
        {
            "Parameters": [
                {"type": "PARALLEL", "selectedParams": shared, "selectedMetrics": [score], "showAllRuns": True}
            ],
            "Training": charts,
        },
    )
    leaderboard |= {"orderByKey": f"tags.`{ORDER_TAG}`", "orderByAsc": True}
    sweeps = _state(
        f"tags.`{KEY_TAG}` = '{PARENT}'",
        ["metrics.`best_score`", "metrics.`test_accuracy`", "tags.`state`", "tags.`metric`", "tags.`data`"],
        {"Best score against seconds of training": [_line("best_score")]},
    )
    return {
        TAG_PREFIX + key_of(sweep): _saved(name, sweep.created_at, leaderboard),
        TAG_PREFIX + ALL_SWEEPS: _saved("All sweeps", 0, sweeps),
    }


def _state(query: str, columns: list[str], sections: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    return {
        "searchFilter": query,
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": columns,
        "compareRunSections": [
            {"uuid": title, "name": title, "display": True, "columns": len(charts)}
            for title, charts in sections.items()
        ],
        "compareRunCharts": [
            {**chart, "uuid": f"{title} {index}", "metricSectionId": title}
            for title, charts in sections.items()
            for index, chart in enumerate(charts)
        ],
    }


def _line(metric: str) -> dict[str, Any]:
    return {"type": "LINE", "metricKey": metric, "xAxisKey": "step", "lineSmoothness": 0, "runsCountToCompare": 10}


def _saved(name: str, created_at: float, state: dict[str, Any]) -> str:
    return json.dumps({"name": name, "createdAt": round(1000 * created_at), "state": json.dumps(state)})
