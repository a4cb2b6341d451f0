"""Chooses the task of a sweep. The sweep's parts know only the protocols in `hpo.core.task`."""

from pathlib import Path

from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.task import VISION, ExportOptions, Task, TaskOutputs
from hpo.results.checkpoints import found_checkpoint, is_sweep
from hpo.storage.ledger import Ledger
from hpo.sweep.reporter import ProgressReporter, Track


def check_metrics(document: Document, settings: Settings) -> Settings:
    """The settings with the task's default metric, and with a direction for every metric."""
    if settings.data is None:
        from hpo.function.task import resolve_metrics
    else:
        from hpo.vision.metrics import resolve_metrics
    return settings.model_copy(update={"metric": resolve_metrics(document, settings)})


def create_task(
    document: Document, settings: Settings, track: Track, reporter: ProgressReporter, earlier: Ledger | None
) -> Task:
    """Reads and checks the task's inputs: the images and the models, or the user's function or program.

    `earlier` is the ledger of the sweep that is continued, if that has scores.
    """
    if settings.train:
        from hpo.function.task import FunctionTask

        return FunctionTask(document, settings, reporter.warn)
    if settings.command:
        from hpo.command.task import CommandTask

        return CommandTask(document, settings, reporter.warn)
    from hpo.vision.task import VisionTask

    return VisionTask(document, settings, track, reporter.warn, earlier, reporter.note)


def outputs_of(kind: str) -> TaskOutputs:
    if kind != VISION:
        from hpo.function.outputs import FunctionOutputs

        return FunctionOutputs()
    from hpo.vision.outputs import VisionOutputs

    return VisionOutputs()


def export(
    place: str, destination: Path, *, trial: int | None, options: ExportOptions, reporter: ProgressReporter
) -> list[str]:
    """Exports from a sweep, an MLflow URI or an earlier export. Returns the lines of a summary."""
    from hpo.function.outputs import export_checkpoint
    from hpo.inference.model_folder import StoredModel, found_model
    from hpo.tracking.fetching import download_checkpoint, is_mlflow_uri
    from hpo.vision.shipping import ship

    if not (is_mlflow_uri(place) or is_sweep(place)):
        with found_model(place, trial) as model:
            return ship(model, destination, options, reporter.track, reporter.warn)
    with (download_checkpoint if is_mlflow_uri(place) else found_checkpoint)(place, trial) as (kind, checkpoint):
        if kind != VISION:
            return export_checkpoint(checkpoint, destination, options)
        return ship(StoredModel.at(checkpoint), destination, options, reporter.track, reporter.warn)
