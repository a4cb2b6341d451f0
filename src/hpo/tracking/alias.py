"""Decides whether a sweep's winner takes the alias `best` from the registered version that has it."""

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from hpo.core.ranking import Ranking
from hpo.storage.records import SweepRecord
from hpo.tracking import content
from hpo.tracking.client import is_outage

ALIAS = "best"


def reason_to_stay(client: MlflowClient, name: str, holder: str, sweep: SweepRecord, ranking: Ranking) -> str | None:
    """Why the alias stays with version `holder` of the model `name`. None if the sweep's winner is to have it.

    The holder's data, metric and score are read from its trial's run and its sweep's, where every release put them.
    """
    run_id = client.get_model_version(name, holder).run_id
    try:
        trial_run = client.get_run(run_id or "").data
        sweep_run = client.get_run(trial_run.tags.get("mlflow.parentRunId", "")).data
    except MlflowException as error:
        if is_outage(error):
            raise
        return "hpo finds no sweep of that version to compare scores with"
    trial = trial_run.tags.get(content.KEY_TAG)
    is_own = trial_run.tags.get(content.SWEEP_TAG) == sweep.uuid
    if is_own and trial in {str(candidate.number) for candidate in ranking.candidates}:
        return None  # The sweep's ranking has compared the two, and with `confirm` it knows more than their scores.

    metric = sweep.metric
    if sweep_run.tags.get(content.DATA_FINGERPRINT_TAG) != sweep.task.fingerprint:
        return "that was scored on other images, labels or splits, so the scores do not compare"
    their_metric = sweep_run.tags.get(content.METRIC_TAG, "").partition(", ")[0]
    if their_metric != metric.name:
        return f"that was chosen by {their_metric}, and this one by {metric.name}"
    # The sweep's run goes first, since hpo 0.2 and earlier logged too good a `score` for a linear probe.
    is_winner = sweep_run.tags.get(content.BEST_TRIAL_TAG) == trial
    winners_score = sweep_run.metrics.get(content.winners_score_name(metric.name)) if is_winner else None
    theirs = trial_run.metrics.get("score") if winners_score is None else winners_score
    assert ranking.winner is not None
    ours = metric.score(ranking.winner)
    if metric.loss(ours) >= metric.loss(theirs):
        return f"its {metric.name} is {theirs:.6g}, and the winner's {ours:.6g} is no better"
    return None
