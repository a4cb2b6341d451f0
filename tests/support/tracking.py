"""Sends a sweep to MLflow, and reads back what is there."""

import mlflow
from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from hpo.storage.folder import embedded_uri
from hpo.storage.ledger import Ledger
from hpo.sweep.tasks import outputs_of
from hpo.tracking.mirror import Mirror


def send(folder, uri=""):
    """One pass of a new mirror, in this process. Returns its warnings."""
    messages = []
    _artifact_repos_cache.clear()  # A real mirror is a new process, which knows no run's old place.
    try:
        ledger = Ledger(folder)
        mirror = Mirror(ledger, outputs_of(ledger.sweep.task.kind), uri, lambda **message: messages.append(message))
        mirror.send_runs()
        mirror.send_artifacts()
    finally:
        mlflow.set_tracking_uri(None)
    return [message["warning"] for message in messages if "warning" in message]


class Mirrored:
    """One sweep's runs, as a user of MLflow's own client sees them."""

    def __init__(self, folder, uri=""):
        self.ledger = Ledger(folder)
        self.client = MlflowClient(uri or embedded_uri(folder.parent))
        self.experiment = self.client.get_experiment_by_name(self.ledger.sweep.settings.tracking.experiment)
        self.runs = self.search(f"tags.`hpo.sweep_id` = '{self.ledger.sweep.uuid}'", ViewType.ALL)
        (self.parent,) = [run for run in self.runs if "mlflow.parentRunId" not in run.data.tags]
        # A trial that started again has a new run, and its first one is deleted.
        live = {run.info.run_name for run in self.runs if run.info.lifecycle_stage == "active"}
        replaced = [run for run in self.runs if run.info.lifecycle_stage != "active" and run.info.run_name in live]
        self.runs = [run for run in self.runs if run not in replaced]
        self.deleted_names = [run.info.run_name for run in replaced]
        self.trials = sorted((run for run in self.runs if run is not self.parent), key=lambda run: run.info.run_name)

    def search(self, query, *arguments, **options):
        return self.client.search_runs([self.experiment.experiment_id], query, *arguments, **options)

    def history(self, run, metric):
        points = self.client.get_metric_history(run.info.run_id, metric)
        return [(point.step, point.value) for point in sorted(points, key=lambda point: (point.step, point.timestamp))]

    def with_checkpoints(self):
        return [n for n, run in enumerate(self.trials) if self.client.list_artifacts(run.info.run_id, "checkpoint")]

    def everything(self):
        return [(run.to_dictionary(), {m: self.history(run, m) for m in run.data.metrics}) for run in self.runs]

    def assert_matches_ledger(self, metrics=("train_loss", "val_accuracy")):
        """One live run for each trial, under the sweep's, with each epoch's points once."""
        assert {run.info.lifecycle_stage for run in self.runs} == {"active"}
        for run, trial in zip(self.trials, self.ledger.trials, strict=True):
            assert run.data.tags["mlflow.parentRunId"] == self.parent.info.run_id
            assert run.data.tags["state"] == trial.state
            assert run.data.params == {name: str(value) for name, value in trial.params.items()}
            assert run.info.status != "RUNNING"
            for metric in metrics:
                assert self.history(run, metric) == [(r.epoch, r.metrics[metric]) for r in trial.history]
