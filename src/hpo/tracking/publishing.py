"""Logs a sweep's winner as an MLflow model, and registers it."""

import shutil
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModelStatus
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from hpo.core.task import PyfuncModel, TaskOutputs
from hpo.tracking.content import PARENT, ModelContent
from hpo.tracking.runs import Runs

ALIAS = "best"
_BEST_MODEL_TAG = "best_model"
_MODEL_TAG, _CHECKPOINT_TAG, _REGISTERED_TAG = "hpo.model_id", "hpo.model_checkpoint", "hpo.registered"


def publish(
    runs: Runs, key: str, checkpoint: Path, content: ModelContent, outputs: TaskOutputs, registered_name: str | None
) -> None:
    """Logs the checkpoint of the trial `key` as a model, if its task can load it as one."""
    if (model := outputs.pyfunc_model(checkpoint)) is None:
        return
    client, remote = runs.client, runs.known[key]
    # A winner that is trained further has another checkpoint. Models from hpo 0.1 lack that tag, and were final.
    if _MODEL_TAG not in remote.tags or remote.tags.get(_CHECKPOINT_TAG, checkpoint.name) != checkpoint.name:
        for earlier in client.search_logged_models([runs.experiment_id], f"source_run_id = '{remote.id}'"):
            # One that was finished may have been registered, and stays.
            if _MODEL_TAG not in remote.tags or earlier.status != LoggedModelStatus.READY:
                client.delete_logged_model(earlier.model_id)
        model_id = client.create_logged_model(
            runs.experiment_id, content.name, source_run_id=remote.id, params=content.params
        ).model_id
        with tempfile.TemporaryDirectory() as folder:
            (data := Path(folder, "export")).mkdir()
            outputs.copy_checkpoint(checkpoint, data)
            client.log_model_artifacts(model_id, str(_save(model, data, Path(folder))))
        client.finalize_logged_model(model_id, "READY")
        client.log_outputs(remote.id, [mlflow.entities.LoggedModelOutput(model_id, step=0)])
        runs.tag(runs.known[PARENT], _REGISTERED_TAG, None)
        runs.tag(remote, _MODEL_TAG, model_id)
        runs.tag(remote, _CHECKPOINT_TAG, checkpoint.name)

    parent, model_id = runs.known[PARENT], remote.tags[_MODEL_TAG]
    if parent.tags.get(_BEST_MODEL_TAG) != f"models:/{model_id}":
        for name, value in content.metrics.items():
            client.log_metric(parent.id, name, value, model_id=model_id)
        outputs_so_far = client.get_run(parent.id).outputs
        if model_id not in {output.model_id for output in (outputs_so_far.model_outputs if outputs_so_far else ())}:
            client.log_outputs(parent.id, [mlflow.entities.LoggedModelOutput(model_id, step=0)])
        runs.tag(parent, _BEST_MODEL_TAG, f"models:/{model_id}")

    # Noted on the sweep's run, since a trial that lost the lead may win it back, and the alias with it.
    registration = f"trial {key} as {registered_name}"
    if registered_name and parent.tags.get(_REGISTERED_TAG) != registration:
        try:
            client.create_registered_model(registered_name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        of_run = client.search_model_versions(f"run_id = '{remote.id}'")
        versions = [v for v in of_run if v.name == registered_name and model_id in (v.source or "")]
        registered = (
            versions[0]
            if versions
            else client.create_model_version(registered_name, f"models:/{model_id}", remote.id, model_id=model_id)
        )
        client.set_registered_model_alias(registered_name, ALIAS, str(registered.version))
        runs.tag(parent, _REGISTERED_TAG, registration)


def _save(model: PyfuncModel, data: Path, folder: Path) -> Path:
    # The package goes along, so that serving needs nothing that is not on the package index.
    unneeded = shutil.ignore_patterns("__pycache__", "sample")
    code = shutil.copytree(Path(__file__).parents[1], folder / "hpo", ignore=unneeded)
    mlflow.pyfunc.save_model(
        str(folder / "model"),
        loader_module=model.loader_module,
        data_path=str(data),
        code_paths=[str(code)],
        signature=ModelSignature(_schema(model.inputs), _schema(model.outputs)),
        pip_requirements=[f"{library}=={version(library).split('+')[0]}" for library in model.libraries],
    )
    return folder / "model"


def _schema(columns: Mapping[str, str]) -> Schema:
    return Schema([ColSpec(kind, name) for name, kind in columns.items()])
