"""Logs a sweep's winner as an MLflow model, and registers it."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, RunTag
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from hpo.core.hashing import digest
from hpo.core.ranking import Ranking
from hpo.core.task import PyfuncModel, TaskOutputs
from hpo.storage.records import SweepRecord
from hpo.tracking.alias import ALIAS, reason_to_stay
from hpo.tracking.content import PARENT, ModelContent
from hpo.tracking.databricks import is_databricks
from hpo.tracking.runs import RemoteRun, Runs

_BEST_MODEL_TAG = "best_model"
_MODEL_TAG, _CHECKPOINT_TAG, _REGISTERED_TAG = "hpo.model_id", "hpo.model_checkpoint", "hpo.registered"
"""The first holds a logged model's id or, on MLflow 2, the `runs:/` URI of the model's folder."""
_MLFLOW_2_MODELS_TAG = "mlflow.log-model.history"


def publish(
    runs: Runs, key: str, checkpoint: Path, content: ModelContent, outputs: TaskOutputs, tell: Callable[..., None]
) -> bool:
    """Logs the checkpoint of the trial `key` as a model, if its task can. Returns whether MLflow has the model."""
    if (model := outputs.pyfunc_model(checkpoint)) is None:
        return False
    remote, parent = runs.known[key], runs.known[PARENT]
    # A winner that is trained further has another checkpoint. Models from hpo 0.1 lack that tag, and were final.
    if _MODEL_TAG not in remote.tags or remote.tags.get(_CHECKPOINT_TAG, checkpoint.name) != checkpoint.name:
        with tempfile.TemporaryDirectory() as folder:
            (data := Path(folder, "export")).mkdir()
            outputs.copy_checkpoint(checkpoint, data)
            saved, earlier = _save(model, data, Path(folder)), _logged_models(runs, remote)
            if earlier is None:
                tags = _log_in_run(runs, remote, saved)
            else:
                tags = _log_model(runs, remote, saved, content, earlier)
        runs.tag(parent, _REGISTERED_TAG, None)
        tags[_CHECKPOINT_TAG] = checkpoint.name
        runs.client.log_batch(remote.id, tags=[RunTag(name, value) for name, value in tags.items()])
        remote.tags |= tags

    model_id = _model_id(remote)
    if model_id and _is_deleted(runs, model_id):
        runs.tag(parent, _BEST_MODEL_TAG, None)
        tell(
            kind="deleted", warning="The winner's model was deleted in MLflow, so it is neither logged nor registered."
        )
        return False
    uri = f"models:/{model_id}" if model_id else remote.tags[_MODEL_TAG]
    if parent.tags.get(_BEST_MODEL_TAG) != uri:
        if model_id:
            _link_to_sweep(runs, model_id, content)
        runs.tag(parent, _BEST_MODEL_TAG, uri)
    return True


def register(runs: Runs, sweep: SweepRecord, ranking: Ranking, name: str, tell: Callable[..., None]) -> None:
    """Makes the winner's published model a version of the model `name`, and gives it the alias if it is better."""
    assert ranking.winner is not None
    remote, parent = runs.known[str(ranking.winner.number)], runs.known[PARENT]
    # Noted on the sweep's run, since a trial that lost the lead may win it back, and the alias with it.
    registration = f"trial {ranking.winner.number} as {name}"
    if parent.tags.get(_REGISTERED_TAG) == registration:
        return
    number = _registered_version(runs, remote, name)
    if number and not is_databricks(mlflow.get_registry_uri()):  # Its legacy workspace registry has no aliases.
        holder = runs.client.get_registered_model(name).aliases.get(ALIAS)
        reason = None if holder is None else reason_to_stay(runs.client, name, str(holder), sweep, ranking)
        if sweep.settings.refit:
            warning = f"The refit is registered as models:/{name}/{number}. It has no score, so `{ALIAS}` is not moved."
            tell(kind="alias", warning=warning)
        elif reason is None:
            runs.client.set_registered_model_alias(name, ALIAS, number)
        elif str(holder) != number:
            tell(
                kind="alias",
                warning=f"The winner is registered as models:/{name}/{number}, but the alias `{ALIAS}` stays with "
                f"version {holder}: {reason}. To move it all the same, set it on the model's page in MLflow.",
            )
    runs.tag(parent, _REGISTERED_TAG, registration)


def _model_id(remote: RemoteRun) -> str | None:
    """None on MLflow 2."""
    return None if remote.tags[_MODEL_TAG].startswith("runs:/") else remote.tags[_MODEL_TAG]


def _is_deleted(runs: Runs, model_id: str) -> bool:
    try:
        runs.client.get_logged_model(model_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return True
    return False


def _logged_models(runs: Runs, remote: RemoteRun) -> list[LoggedModel] | None:
    """None if the server is MLflow 2, which has no such thing."""
    try:
        return list(runs.client.search_logged_models([runs.experiment_id], f"source_run_id = '{remote.id}'"))
    except MlflowException as error:
        if error.error_code in ("ENDPOINT_NOT_FOUND", "NOT_FOUND"):
            return None
        raise


def _log_model(
    runs: Runs, remote: RemoteRun, saved: Path, content: ModelContent, earlier: list[LoggedModel]
) -> dict[str, str]:
    """Returns the tags with which the run is to record the model."""
    client = runs.client
    for each in earlier:
        # One that was finished may have been registered, and stays.
        if _MODEL_TAG not in remote.tags or each.status != LoggedModelStatus.READY:
            client.delete_logged_model(each.model_id)
    model_id = client.create_logged_model(
        runs.experiment_id, content.name, source_run_id=remote.id, params=content.params
    ).model_id
    client.log_model_artifacts(model_id, str(saved))
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(remote.id, [LoggedModelOutput(model_id, step=0)])
    return {_MODEL_TAG: model_id}


def _log_in_run(runs: Runs, remote: RemoteRun, saved: Path) -> dict[str, str]:
    """In MLflow 2, a model is a folder among a run's artifacts, which a tag lists. Returns the run's new tags."""
    earlier = json.loads(remote.tags.get(_MLFLOW_2_MODELS_TAG, "[]"))
    path = f"model-{len(earlier) + 1}" if earlier else "model"  # An earlier one may have been registered, and stays.
    runs.client.log_artifacts(remote.id, str(saved), path)
    entry = Model.load(saved).get_tags_dict() | {"run_id": remote.id, "artifact_path": path}
    return {_MODEL_TAG: f"runs:/{remote.id}/{path}", _MLFLOW_2_MODELS_TAG: json.dumps([*earlier, entry])}


def _link_to_sweep(runs: Runs, model_id: str, content: ModelContent) -> None:
    client, parent = runs.client, runs.known[PARENT]
    for name, value in content.metrics.items():
        client.log_metric(parent.id, name, value, model_id=model_id)
    outputs_so_far = client.get_run(parent.id).outputs
    if model_id not in {output.model_id for output in (outputs_so_far.model_outputs if outputs_so_far else ())}:
        client.log_outputs(parent.id, [LoggedModelOutput(model_id, step=0)])


def _registered_version(runs: Runs, remote: RemoteRun, name: str) -> str | None:
    """The number of the version that holds the run's model, which is created once. None if it has been deleted."""
    client, model_id = runs.client, _model_id(remote)
    folder = remote.tags[_MODEL_TAG].replace(f"runs:/{remote.id}", remote.artifact_uri)
    source = f"models:/{model_id}" if model_id else folder
    version_tag = f"hpo.version.{digest(name, source)}"
    was_created = version_tag in remote.tags
    try:
        if not was_created:
            client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):  # The second is Unity Catalog's.
            raise
    # Databricks filters versions only by name. Elsewhere, a name may hold quotes that no filter can express.
    query = f"name = '{name}'" if is_databricks(client.tracking_uri) else f"run_id = '{remote.id}'"
    for found in client.search_model_versions(query):
        if found.name == name and (model_id in (found.source or "") if model_id else found.source == source):
            break
    else:
        if was_created:
            return None
        found = client.create_model_version(name, source, remote.id, model_id=model_id)
    runs.tag(remote, version_tag, str(found.version))
    return str(found.version)


def _save(model: PyfuncModel, data: Path, folder: Path) -> Path:
    # The package goes along, so that serving needs nothing that is not on the package index.
    unneeded = shutil.ignore_patterns("__pycache__", "sample")
    code = shutil.copytree(Path(__file__).parents[1], folder / "hpo", ignore=unneeded)
    params = ParamSchema([ParamSpec(name, "long", default) for name, default in model.params.items()])
    mlflow.pyfunc.save_model(
        str(folder / "model"),
        loader_module=model.loader_module,
        data_path=str(data),
        code_paths=[str(code)],
        signature=ModelSignature(_schema(model.inputs), _schema(model.outputs), params),
        pip_requirements=model.requirements,
    )
    return folder / "model"


def _schema(columns: Mapping[str, str]) -> Schema:
    return Schema([ColSpec(kind, name) for name, kind in columns.items()])
