"""Saved views, so that MLflow's UI opens on a leaderboard and charts in place of a list of names and dates."""

import json
from collections.abc import Sequence
from typing import Any

from hpo.core.trial import Trial
from hpo.storage.records import SweepRecord
from hpo.tracking.content import KEY_TAG, PARENT

ALL_SWEEPS = "hpo-sweeps"
TAG_PREFIX = "mlflow.sharedViewState."


def key_of(sweep: SweepRecord) -> str:
    return f"hpo-{sweep.uuid}"


def route(experiment_id: str, key: str) -> str:
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={key}"


def experiment_tags(sweep: SweepRecord, trials: Sequence[Trial], name: str, parent_id: str) -> dict[str, str]:
    """The UI keeps each view as JSON in a tag of the experiment."""
    params = [f"params.`{parameter}`" for parameter in sweep.varied]
    costs = [cost.name for cost in sweep.objectives[1:]]
    size, score = ({"key": key, "type": "METRIC"} for key in ([*costs, "num_parameters"][0], "score"))
    metrics = [f"metrics.`{key}`" for key in dict.fromkeys(["score", *costs, "num_parameters", "test_accuracy"])]
    # The chart leaves out any run that lacks one of its parameters.
    shared = [parameter for parameter in sweep.varied if all(parameter in trial.params for trial in trials)]
    leaderboard = _state(
        f"tags.`mlflow.parentRunId` = '{parent_id}'",
        [*metrics, *params, "tags.`state`", *(["tags.`pareto_front`"] if costs else [])],
        {
            "Parameters": [
                {"type": "PARALLEL", "selectedParams": shared, "selectedMetrics": ["score"], "showAllRuns": True}
            ],
            "Training": [
                _line(sweep.metric.name),
                _line("train_loss"),
                {"type": "SCATTER", "xaxis": size, "yaxis": score, "runsCountToCompare": 100},
            ],
        },
    )
    leaderboard["orderByAsc"] = not sweep.metric.maximize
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
