"""Chooses the task of a sweep. The sweep's parts know only the protocols in `hpo.core.task`."""

from pathlib import Path

from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.task import FUNCTION, VISION, Task, TaskOutputs
from hpo.results.sweep import find_checkpoint, is_sweep
from hpo.sweep.reporter import ProgressReporter


def check_metrics(document: Document, settings: Settings) -> Settings:
    """The settings with the task's default metric, and with a direction for every metric."""
    if settings.train:
        from hpo.function.task import resolve_metrics
    else:
        from hpo.vision.metrics import resolve_metrics
    return settings.model_copy(update={"metric": resolve_metrics(document, settings)})


def create_task(document: Document, settings: Settings, reporter: ProgressReporter) -> Task:
    """Reads and checks the task's inputs: the images and the models, or the user's function."""
    if settings.train:
        from hpo.function.task import FunctionTask

        return FunctionTask(document, settings, reporter.warn)
    from hpo.vision.task import VisionTask

    return VisionTask(document, settings, reporter.track, reporter.warn)


def outputs_of(kind: str) -> TaskOutputs:
    if kind == FUNCTION:
        from hpo.function.outputs import FunctionOutputs

        return FunctionOutputs()
    from hpo.vision.outputs import VisionOutputs

    return VisionOutputs()


def export(place: str, destination: Path, *, trial: int | None, onnx: bool) -> tuple[str, list[str]]:
    """Exports from a sweep, an MLflow URI or an earlier export. Returns the task's kind and the files written."""
    from hpo.tracking.fetching import download_checkpoint, is_mlflow_uri
    from hpo.vision.inference.model_folder import find_model

    if is_mlflow_uri(place):
        with download_checkpoint(place, trial) as (kind, checkpoint):
            return kind, outputs_of(kind).export(checkpoint, destination, onnx=onnx)
    kind, checkpoint = find_checkpoint(place, trial) if is_sweep(place) else (VISION, find_model(place, trial).weights)
    return kind, outputs_of(kind).export(checkpoint, destination, onnx=onnx)
