"""Brings MLflow up to date with a ledger."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from ruamel.yaml import YAML

from hpo.domain.ranking import Ranking
from hpo.domain.record import SweepState
from hpo.domain.trial import Trial, TrialState
from hpo.results.model_folder import StoredModel
from hpo.store.checkpoints import Checkpoints
from hpo.store.ledger import Ledger
from hpo.tracking import content, embedded
from hpo.tracking.publishing import publish
from hpo.tracking.runs import PARENT, Remote, Runs

_CHECKPOINT, _CHECKPOINT_TAG = "checkpoint", "hpo.checkpoint_epoch"
_NO_CHECKPOINT, _UPLOADING = "none", "uploading"
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 200_000


class Mirror:
    """After any exception, make a new one: what this one remembers of the server may be wrong."""

    def __init__(self, ledger: Ledger, uri: str, tell: Callable[..., None]) -> None:
        self._ledger, self._tell = ledger, tell
        self._output = None if uri else ledger.folder.parent
        mlflow.set_tracking_uri(uri or embedded.prepare(ledger.folder.parent))
        self._client = MlflowClient()
        self._runs = Runs(self._client, self._experiment(), ledger.sweep.uuid)
        if self._runs.restored:
            tell(kind="behind", warning="Some of this sweep's MLflow runs had been deleted, and are restored.")
        self._mirrored: dict[int, Trial] = {}
        self._undeletable: set[str] = set()

    def catch_up(self) -> None:
        sweep, name = self._ledger.sweep, self._ledger.folder.name
        ranking = sweep.rank(self._ledger.trials)
        parent = self._runs.send(PARENT, content.of_sweep(sweep, ranking, name, _as_yaml(sweep.settings)))
        if parent.id != sweep.mlflow_run_id:
            self._tell(trial=None, run_id=parent.id)
        for trial in self._ledger.trials:
            if self._mirrored.get(trial.number) is not trial:
                remote = self._runs.send(str(trial.number), content.of_trial(trial, sweep, name))
                self._mirrored[trial.number] = trial
                self._tell(**({} if remote.id == trial.mlflow_run_id else {"trial": trial.number, "run_id": remote.id}))
        self._mirror_checkpoints(ranking)
        if sweep.state is SweepState.FINISHED and ranking.winner and (model := self._model_of(ranking.winner)):
            publish(self._runs, str(ranking.winner.number), model, sweep.settings["tracking"]["register"])

    def _experiment(self) -> str:
        name = self._ledger.sweep.settings["tracking"]["experiment"]
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                location = self._output and embedded.artifact_root(self._output)
                return str(
                    self._client.create_experiment(
                        name, location, {"mlflow.experimentKind": "custom_model_development"}
                    )
                )
            except MlflowException:  # Another sweep may have been quicker.
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            self._client.restore_experiment(experiment.experiment_id)
            self._tell(kind="behind", warning=f"The MLflow experiment '{name}' had been deleted, and is restored.")
        return str(experiment.experiment_id)

    def _mirror_checkpoints(self, ranking: Ranking) -> None:
        keepers = {
            str(trial.number): trial for trial in ranking.keepers(self._ledger.sweep.settings["keep_checkpoints"])
        }
        for key, remote in self._runs.known.items():
            if key not in keepers and remote.tags.get(_CHECKPOINT_TAG, _NO_CHECKPOINT) != _NO_CHECKPOINT:
                self._delete_checkpoint(remote)
        for key, trial in keepers.items():
            remote, epoch = self._runs.known[key], str(ranking.metric.best_epoch(trial.history).epoch)
            if trial.state is not TrialState.RUNNING and remote.tags.get(_CHECKPOINT_TAG) != epoch:
                with tempfile.TemporaryDirectory() as folder:
                    if not self._stage(trial, Path(folder)):
                        continue
                    # Marked first, so that an upload cut short is either redone or cleared away.
                    self._runs.tag(remote, _CHECKPOINT_TAG, _UPLOADING)
                    self._client.log_artifacts(remote.id, folder, _CHECKPOINT)
                self._runs.tag(remote, _CHECKPOINT_TAG, epoch)

    def _stage(self, trial: Trial, folder: Path) -> bool:
        """False if the driver has deleted the weights since the ledger was read."""
        try:
            if model := self._model_of(trial):
                model.copy_to(folder)
        except FileNotFoundError:
            return False
        return model is not None

    def _model_of(self, trial: Trial) -> StoredModel | None:
        if (weights := Checkpoints(self._ledger.folder).best_weights(trial, self._ledger.sweep.metric)) is None:
            return None
        self._tell(seconds=weights.stat().st_size / _SLOWEST_UPLOAD_BYTES_PER_SECOND)
        return StoredModel.at(weights)

    def _delete_checkpoint(self, remote: Remote) -> None:
        if remote.id in self._undeletable:
            return
        try:
            get_artifact_repository(remote.artifact_uri).delete_artifacts(_CHECKPOINT)
        except (MlflowException, NotImplementedError, PermissionError):
            self._client.get_run(remote.id)  # Raises if the server is down rather than unwilling.
            self._undeletable.add(remote.id)
            warning = "MLflow refuses to delete checkpoints that are no longer among the best, so they pile up there."
            self._tell(kind="deletion", warning=f"{warning} A server with login wants the MANAGE permission for it.")
        else:
            self._runs.tag(remote, _CHECKPOINT_TAG, _NO_CHECKPOINT)


def _as_yaml(settings: dict[str, Any]) -> str:
    text, yaml = io.StringIO(), YAML()
    yaml.dump(settings, text)
    return text.getvalue()
