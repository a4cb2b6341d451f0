"""Makes an exported folder into an MLflow model, which `mlflow models serve` takes as it is."""

import ast
import platform
import zipfile
from importlib.metadata import packages_distributions, version
from json import dumps
from pathlib import Path

import yaml

from hpo.core.task import PyfuncModel
from hpo.inference.model_folder import StoredModel
from hpo.models.architectures import TIMM_PREFIX, is_builder, is_plain_dinov2
from hpo.models.card import builder_file

_CODE, _ENVIRONMENT = "hpo.zip", "python_env.yaml"
_LIBRARIES = ("torch", "einops", "safetensors", "pillow", "pillow-heif", "tifffile", "imagecodecs", "numpy", "pandas")
"""What `hpo.load_model` imports, whatever the model."""


def pyfunc_model(model: StoredModel) -> PyfuncModel:
    outputs = {"label": "string", "probability": "double"}
    outputs |= {"labels": "string"} if model.card.thresholds else {}
    outputs |= {"unfamiliar": "boolean"} | ({"unsure": "boolean"} if model.card.can_be_unsure else {})
    requirements = [f"{library}=={version(library).split('+')[0]}" for library in _libraries(model)]
    return PyfuncModel("hpo.tracking.pyfunc", {"image": "binary"}, outputs, {"top": 0}, requirements)


def write_mlflow_files(model: StoredModel, folder: Path) -> None:
    """MLflow's own `save_model` would put a second copy of the weights into a subfolder."""
    described = pyfunc_model(model)
    flavor = {"loader_module": described.loader_module, "data": ".", "code": _CODE, "env": {"virtualenv": _ENVIRONMENT}}
    signature = {
        "inputs": dumps([{"name": name, "type": kind} for name, kind in described.inputs.items()]),
        "outputs": dumps([{"name": name, "type": kind} for name, kind in described.outputs.items()]),
        "params": dumps([{"name": name, "type": "long", "default": each} for name, each in described.params.items()]),
    }
    environment = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": [f"mlflow=={version('mlflow')}", *described.requirements],
    }
    (folder / "MLmodel").write_text(yaml.safe_dump({"flavors": {"python_function": flavor}, "signature": signature}))
    (folder / _ENVIRONMENT).write_text(yaml.safe_dump(environment))
    package = Path(__file__).parents[1]  # It goes along, since it is not on the package index.
    with zipfile.ZipFile(folder / _CODE, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(package.rglob("*.py")):
            archive.write(file, file.relative_to(package.parent))


def _libraries(model: StoredModel) -> list[str]:
    """The libraries of every model, and the installed ones that this model's code comes from or imports."""
    name = model.card.config["model"]
    modules = ["timm"] if name.startswith(TIMM_PREFIX) else []
    modules += ["onnxruntime"] if model.card.int8_digest else []
    if model.card.architecture is not None and not is_plain_dinov2(model.card.architecture):
        modules.append("transformers")
    for source in model.code.files.values() if model.code else ():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
    if is_builder(name) and builder_file(name) is None:
        modules.append(name.partition(":")[0])
    packages = [package for module in modules if (package := module.partition(".")[0]) != "hpo"]
    installed = packages_distributions() if packages else {}
    imported = (library for package in packages for library in installed.get(package, ()))
    return list(dict.fromkeys([*_LIBRARIES, *imported]))
