"""Logs a sweep's winner as an MLflow model, and registers it."""

import ast
import shutil
import tempfile
from importlib.metadata import packages_distributions, version
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from hpo.models.architectures import TIMM_PREFIX, is_builder
from hpo.tracking.content import PARENT
from hpo.tracking.runs import Runs
from hpo.vision.inference.model_folder import StoredModel

ALIAS = "best"
_MODEL_TAG, _REGISTERED_TAG = "hpo.model_id", "hpo.registered"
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

    # Noted on the sweep's run, since a trial that lost the lead may win it back, and the alias with it.
    parent, registration = runs.known[PARENT], f"trial {key} as {registered_name}"
    if registered_name and parent.tags.get(_REGISTERED_TAG) != registration:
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
        runs.tag(parent, _REGISTERED_TAG, registration)


def _save(model: StoredModel, folder: Path) -> Path:
    (data := folder / "export").mkdir()
    model.copy_to(data)
    # The package goes along, so that serving needs nothing that is not on the package index.
    unneeded = shutil.ignore_patterns("__pycache__", "sample")
    code = shutil.copytree(Path(__file__).parents[1], folder / "hpo", ignore=unneeded)
    mlflow.pyfunc.save_model(
        str(folder / "model"),
        loader_module="hpo.tracking.pyfunc",
        data_path=str(data),
        code_paths=[str(code)],
        signature=_SIGNATURE,
        pip_requirements=[f"{library}=={version(library).split('+')[0]}" for library in _libraries(model)],
    )
    return folder / "model"


def _libraries(model: StoredModel) -> list[str]:
    """Those of every model, and the installed ones that this model's code comes from or imports."""
    name = model.card.config["model"]
    modules = ["timm"] if name.startswith(TIMM_PREFIX) else []
    if model.builder is not None:
        for node in ast.walk(ast.parse(model.builder.read_bytes())):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
    elif is_builder(name):
        modules.append(name.partition(":")[0])
    packages = [package for module in modules if (package := module.partition(".")[0]) != "hpo"]
    installed = packages_distributions() if packages else {}
    imported = (library for package in packages for library in installed.get(package, ()))
    return list(dict.fromkeys([*_REQUIREMENTS, *imported]))
