"""Logs a sweep's winner as an MLflow model, and registers it."""

import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from hpo.domain.architectures import TIMM_PREFIX
from hpo.results.model_folder import StoredModel
from hpo.tracking.runs import Runs

ALIAS = "best"
_MODEL_TAG = "hpo.model_id"
_REQUIREMENTS = ("torch", "einops", "safetensors", "pillow", "numpy", "pandas")
_SIGNATURE = ModelSignature(
    Schema([ColSpec("binary", "image")]), Schema([ColSpec("string", "label"), ColSpec("double", "probability")])
)


def publish(runs: Runs, key: str, model: StoredModel, registered_name: str | None) -> None:
    client, remote = runs.client, runs.known[key]
    if _MODEL_TAG not in remote.tags:
        for unfinished in client.search_logged_models([runs.experiment_id], f"source_run_id = '{remote.id}'"):
            client.delete_logged_model(unfinished.model_id)
        model_id = client.create_logged_model(runs.experiment_id, "model", source_run_id=remote.id).model_id
        with tempfile.TemporaryDirectory() as folder:
            client.log_model_artifacts(model_id, str(_save(model, Path(folder))))
        client.finalize_logged_model(model_id, "READY")
        client.log_outputs(remote.id, [mlflow.entities.LoggedModelOutput(model_id, step=0)])
        runs.tag(remote, _MODEL_TAG, model_id)

    if registered_name and remote.tags.get("hpo.registered_as") != registered_name:
        try:
            client.create_registered_model(registered_name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        model_id = remote.tags[_MODEL_TAG]
        versions = [v for v in client.search_model_versions(f"run_id = '{remote.id}'") if v.name == registered_name]
        registered = (
            versions[0]
            if versions
            else client.create_model_version(registered_name, f"models:/{model_id}", remote.id, model_id=model_id)
        )
        client.set_registered_model_alias(registered_name, ALIAS, str(registered.version))
        runs.tag(remote, "hpo.registered_as", registered_name)


def _save(model: StoredModel, folder: Path) -> Path:
    (data := folder / "export").mkdir()
    model.copy_to(data)
    # The package goes along, so that serving needs nothing that is not on the package index.
    unneeded = shutil.ignore_patterns("__pycache__", "sample")
    code = shutil.copytree(Path(__file__).parents[1], folder / "hpo", ignore=unneeded)
    libraries = [*_REQUIREMENTS, *(["timm"] if model.card.config["model"].startswith(TIMM_PREFIX) else [])]
    mlflow.pyfunc.save_model(
        str(folder / "model"),
        loader_module="hpo.tracking.pyfunc",
        data_path=str(data),
        code_paths=[str(code)],
        signature=_SIGNATURE,
        pip_requirements=[f"{library}=={version(library).split('+')[0]}" for library in libraries],
    )
    return folder / "model"
