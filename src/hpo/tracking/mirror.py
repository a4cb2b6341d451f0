"""Brings MLflow up to date with a ledger."""

from collections.abc import Callable
from contextlib import suppress

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from hpo.config.secrets import MASK, redact
from hpo.core.errors import HpoError
from hpo.core.ranking import Ranking
from hpo.core.task import TaskOutputs
from hpo.core.trial import Trial
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState
from hpo.tracking import content, databricks, embedded, views
from hpo.tracking.artifacts import Artifacts
from hpo.tracking.faults import Faults
from hpo.tracking.outgoing import Outgoing
from hpo.tracking.publishing import publish, register
from hpo.tracking.runs import Runs


class Mirror:
    """Sends a sweep to MLflow. After any exception, make a new Mirror: what this one remembers may be wrong.

    A run or a file that MLflow refuses holds up no other. The pass then ends with a PartlySentError.
    """

    def __init__(self, ledger: Ledger, outputs: TaskOutputs, uri: str, tell: Callable[..., None]) -> None:
        """`tell` sends its keyword arguments to the driver. An empty `uri` is the store in the output folder."""
        if MASK in uri and uri == redact(uri):  # As in a refit, which takes the URI from its sweep's ledger.
            raise HpoError(f"hpo did not store the parts marked {MASK}, so MLFLOW_TRACKING_URI must give the whole URI")
        self._outgoing, self._outputs, self._tell = Outgoing(ledger, uri), outputs, tell
        self._output = ledger.folder.parent if self._outgoing.is_embedded else None
        mlflow.set_tracking_uri(uri or embedded.prepare(ledger.folder.parent))
        self._client = MlflowClient()
        name = ledger.sweep.settings.tracking.experiment
        experiment = self._experiment(databricks.experiment_path(name, uri) if databricks.is_databricks(uri) else name)
        self._experiment_tags = dict(experiment.tags)
        # In the embedded store, the default experiment keeps the count, so that it outlasts the sweep's experiment.
        counter = self._client.get_experiment("0") if self._output else experiment
        self._runs = Runs(self._client, experiment, ledger.sweep.uuid, counter)
        if self._runs.is_sweep_deleted:
            warning = (
                f"MLflow gets no new trials, report or model, since the experiment '{name}' or this sweep's run in it "
                "was deleted. To send them, restore that in MLflow, or set tracking.experiment to another name."
            )
            tell(kind="deleted", warning=warning)
        self._artifacts = Artifacts(self._outgoing, outputs, self._runs, tell)
        self._mirrored: dict[int, tuple[Trial, dict[str, bool]]] = {}

    @property
    def was_sent(self) -> bool:
        """Whether the store has the sweep's run, or had it until the user deleted it."""
        return content.PARENT in self._runs.known or self._runs.is_sweep_deleted

    def send_runs(self) -> None:
        """Sends parameters, metrics, tags and states. None of that touches the artifact store."""
        sweep, trials, name = self._outgoing.sweep, self._outgoing.trials, self._outgoing.folder.name
        ranking, faults = sweep.rank(trials), self._faults()
        parent_content = content.of_sweep(sweep, ranking, name)
        if parent := self._runs.create(content.PARENT, parent_content):
            if parent.id != sweep.mlflow_run_id:
                self._tell(trial=None, run_id=parent.id)
            with faults.deferred("the sweep's run"):
                self._runs.send(content.PARENT, parent_content)
                self._save_views(views.experiment_tags(sweep, trials, name, parent.id))
        front = {trial.number for trial in ranking.front}
        for trial in trials:
            marks = {"on_front": trial.number in front, "is_winner": trial is ranking.winner}
            if self._mirrored.get(trial.number) == (trial, marks):
                continue
            with faults.deferred(f"trial {trial.number}"):
                remote = self._runs.send(str(trial.number), content.of_trial(trial, sweep, name, **marks))
                self._mirrored[trial.number] = trial, marks
                if remote and remote.id != trial.mlflow_run_id:
                    self._tell(trial=trial.number, run_id=remote.id)
                else:
                    self._tell()
        self._runs.save_count()
        faults.raise_first()

    def send_artifacts(self) -> None:
        """Sends the files and the model of those runs that the server has."""
        sweep = self._outgoing.sweep
        ranking, faults = sweep.rank(self._outgoing.trials), self._faults()
        self._artifacts.send_text_files(faults)
        with faults.deferred("the report"):
            self._artifacts.send_report()
        self._artifacts.send_checkpoints(ranking, faults)
        if sweep.state is SweepState.FINISHED:
            self._send_model(ranking)
        faults.raise_first()

    def _send_model(self, ranking: Ranking) -> None:
        sweep, winner, runs = self._outgoing.sweep, ranking.winner, self._runs
        if winner is None or not (runs.find(content.PARENT) and runs.is_alive(content.PARENT)):
            return
        key, model = str(winner.number), content.of_model(winner, sweep, self._outgoing.folder.name)
        if runs.find(key) and runs.is_alive(key) and (checkpoint := self._artifacts.checkpoint_of(winner)):
            has_model = publish(runs, key, checkpoint, model, self._outputs, self._tell)
            if has_model and sweep.settings.tracking.register_as:
                register(runs, sweep, ranking, sweep.settings.tracking.register_as, self._tell)
        elif key in runs.deleted:
            self._tell(kind="deleted", warning="The winner's run was deleted in MLflow, so it is sent no model.")

    def _faults(self) -> Faults:
        return Faults(lambda: self._client.get_experiment(self._runs.experiment_id))

    def _experiment(self, name: str) -> Experiment:
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            location = embedded.artifact_root(self._output) if self._output else None
            try:
                self._client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
            except MlflowException:  # Another sweep may have been quicker.
                if self._client.get_experiment_by_name(name) is None:
                    raise
            return self._experiment(name)
        return experiment

    def _save_views(self, tags: dict[str, str]) -> None:
        for name, view in tags.items():
            if self._experiment_tags.get(name) != view:
                with suppress(MlflowException):  # A server that will not keep a view still gets the runs.
                    self._client.set_experiment_tag(self._runs.experiment_id, name, view)
                self._experiment_tags[name] = view
