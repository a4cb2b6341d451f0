"""What becomes of an image sweep's checkpoints: exported models, an MLflow model, and sections of the report."""

import ast
from importlib.metadata import packages_distributions
from pathlib import Path

from hpo.core.task import PyfuncModel, TaskRecord
from hpo.core.trial import Trial
from hpo.inference.export import export
from hpo.inference.model_folder import StoredModel
from hpo.models.architectures import TIMM_PREFIX, is_builder, is_plain_dinov2
from hpo.models.card import builder_file

_LIBRARIES = ("torch", "einops", "safetensors", "pillow", "pillow-heif", "tifffile", "imagecodecs", "numpy", "pandas")
"""What `hpo.load_model` imports, whatever the model."""


class VisionOutputs:
    def copy_checkpoint(self, checkpoint: Path, folder: Path) -> None:
        StoredModel.at(checkpoint).copy_to(folder)

    def export(self, checkpoint: Path, destination: Path, *, format: str) -> list[str]:
        return export(StoredModel.at(checkpoint), destination, format=format)

    def pyfunc_model(self, checkpoint: Path) -> PyfuncModel:
        model = StoredModel.at(checkpoint)
        return PyfuncModel(
            "hpo.tracking.pyfunc",
            inputs={"image": "binary"},
            outputs={"label": "string", "probability": "double"}
            | ({"labels": "string"} if model.card.thresholds else {})
            | {"unfamiliar": "boolean"},
            libraries=_libraries(model),
        )

    def report_sections(self, record: TaskRecord, winner: Trial | None) -> str:
        from hpo.vision.report import render_sections

        return render_sections(record.details["classes"], winner)


def _libraries(model: StoredModel) -> list[str]:
    """The libraries of every model, and the installed ones that this model's code comes from or imports."""
    name = model.card.config["model"]
    modules = ["timm"] if name.startswith(TIMM_PREFIX) else []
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
