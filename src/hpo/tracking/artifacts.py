"""Keeps the best checkpoints, the report and a few text files in MLflow, and nothing else of any size."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from hpo.core.hashing import digest
from hpo.core.ranking import Ranking
from hpo.core.task import TaskOutputs
from hpo.core.trial import Trial, TrialState
from hpo.storage.files import files_in
from hpo.storage.folder import REPORT
from hpo.storage.records import SweepState
from hpo.tracking.attributes import record_attributes
from hpo.tracking.content import CHECKPOINT, CHECKPOINT_TAG, PARENT, UPLOADING, text_files
from hpo.tracking.faults import Faults
from hpo.tracking.outgoing import Outgoing
from hpo.tracking.runs import RemoteRun, Runs

_REPORT_TAG, _TEXT_TAG, _TESTED_TAG = "hpo.report", "hpo.text", "hpo.checkpoint_tested_on"
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 200_000


class Artifacts:
    def __init__(self, outgoing: Outgoing, outputs: TaskOutputs, runs: Runs, tell: Callable[..., None]) -> None:
        self._outgoing, self._outputs, self._runs, self._tell = outgoing, outputs, runs, tell
        self._undeletable: set[str] = set()

    def send_text_files(self, faults: Faults) -> None:
        for key, (name, text) in text_files(self._outgoing.sweep_file(), self._outgoing.trials).items():
            if (remote := self._runs.find(key)) and remote.tags.get(_TEXT_TAG) != (version := digest(text)):
                with faults.deferred(name):
                    self._runs.client.log_text(remote.id, text, name)
                    self._runs.tag(remote, _TEXT_TAG, version)
                    self._tell()

    def send_checkpoints(self, ranking: Ranking, faults: Faults) -> None:
        kept = ranking.best_to_keep(self._outgoing.sweep.settings.keep_checkpoints)
        best_trials = {str(trial.number): trial for trial in kept}
        for key, trial in best_trials.items():
            best = ranking.metric.best_checkpoint(trial.history)
            if best is None or (remote := self._runs.find(key)) is None:
                continue
            if trial.state is not TrialState.RUNNING and remote.tags.get(CHECKPOINT_TAG) != str(best.epoch):
                with faults.deferred(f"the checkpoint of trial {key}"):
                    self._send_checkpoint(trial, remote, str(best.epoch))
            elif trial.test and remote.tags.get(_TESTED_TAG) != str(trial.test.samples):
                with faults.deferred(f"the model card of trial {key}"):
                    self._send_model_card(trial, remote)
        for key, remote in self._runs.known.items():
            if key not in best_trials and CHECKPOINT_TAG in remote.tags and remote.id not in self._undeletable:
                with faults.deferred(f"the checkpoint of trial {key}"):
                    self._delete_checkpoint(remote)

    def send_report(self) -> None:
        path, parent = self._outgoing.folder / REPORT, self._runs.find(PARENT)
        if self._outgoing.sweep.state is SweepState.RUNNING:
            return  # It changes every few seconds, and has megabytes.
        if parent is None or not path.is_file():
            return
        version = digest(path.read_bytes(), self._outgoing.is_whole)
        if parent.tags.get(_REPORT_TAG) != version:
            self._announce(path)
            self._runs.client.log_text(parent.id, self._outgoing.report(self._outputs), REPORT)
            self._runs.tag(parent, _REPORT_TAG, version)

    def checkpoint_of(self, trial: Trial) -> Path | None:
        """The trial's best checkpoint, if it is intact, for an upload that is about to begin."""
        if (checkpoint := self._outgoing.checkpoints.best_weights(trial)) is not None:
            self._announce(checkpoint)
        return checkpoint

    def _send_checkpoint(self, trial: Trial, remote: RemoteRun, epoch: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            if not self._stage(trial, Path(folder)):
                return
            # Marked first, so that an upload cut short is either redone or cleared away.
            has_earlier = CHECKPOINT_TAG in remote.tags
            self._runs.tag(remote, CHECKPOINT_TAG, UPLOADING)
            if has_earlier:
                self._delete_stale_files(remote, Path(folder))
            self._runs.client.log_artifacts(remote.id, folder, CHECKPOINT)
        self._runs.tag(remote, CHECKPOINT_TAG, epoch)
        self._runs.tag(remote, _TESTED_TAG, str(trial.test.samples) if trial.test else None)

    def _send_model_card(self, trial: Trial, remote: RemoteRun) -> None:
        """A checkpoint that was sent before its test gets the scores, without its weights going again."""
        with tempfile.TemporaryDirectory() as folder:
            if trial.test and self._stage(trial, Path(folder)):
                for card in (*Path(folder).glob("*.md"), *Path(folder).glob("model.json")):
                    self._runs.client.log_artifact(remote.id, str(card), CHECKPOINT)
                self._runs.tag(remote, _TESTED_TAG, str(trial.test.samples))

    def _announce(self, upload: Path) -> None:
        """Tells the driver how long this upload may take, so that it waits for it at the end of the sweep."""
        files = [upload / file for file in files_in(upload)] if upload.is_dir() else [upload]
        self._tell(seconds=sum(file.stat().st_size for file in files) / _SLOWEST_UPLOAD_BYTES_PER_SECOND)

    def _stage(self, trial: Trial, folder: Path) -> bool:
        """Copies the trial's best checkpoint into `folder`. False if the driver has deleted it in the meantime."""
        with suppress(FileNotFoundError):
            if checkpoint := self.checkpoint_of(trial):
                self._outputs.copy_checkpoint(checkpoint, folder)
                record_attributes(folder)
                return True
        return False

    def _delete_stale_files(self, remote: RemoteRun, replacement: Path) -> None:
        """An upload overwrites files of the same name, but a function may name its files after the epoch."""
        earlier = self._runs.client.list_artifacts(remote.id, CHECKPOINT)
        if any(each.is_dir or not (replacement / Path(each.path).name).exists() for each in earlier):
            self._delete_checkpoint(remote)
            self._runs.tag(remote, CHECKPOINT_TAG, UPLOADING)

    def _delete_checkpoint(self, remote: RemoteRun) -> None:
        try:
            _delete(get_artifact_repository(remote.artifact_uri))
        except Exception:  # Each kind of artifact store refuses with its own library's error.
            self._runs.client.get_run(remote.id)  # Raises if the server is down rather than unwilling.
            self._undeletable.add(remote.id)
            warning = "MLflow refuses to delete checkpoints that are no longer among the best, so they pile up there."
            self._tell(kind="deletion", warning=f"{warning} A server with login wants the MANAGE permission for it.")
        else:
            self._runs.tag(remote, CHECKPOINT_TAG, None)


def _delete(repository: ArtifactRepository) -> None:
    if isinstance(repository, LocalArtifactRepository):  # Its own method decodes a path's % signs twice.
        with suppress(FileNotFoundError):
            shutil.rmtree(Path(repository.artifact_dir, CHECKPOINT))
    else:
        repository.delete_artifacts(CHECKPOINT)
