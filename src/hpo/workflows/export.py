"""`hpo export`: finds a model or a function's checkpoint, and has its task write it."""

from pathlib import Path

from hpo.core.task import VISION, ExportOptions
from hpo.function.outputs import export_checkpoint
from hpo.results.checkpoints import found_checkpoint, is_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.tracking.fetching import download_checkpoint, is_mlflow_uri
from hpo.vision.finding import found_model, model_in
from hpo.vision.shipping import ship


def export(
    place: str, destination: Path, *, trial: int | None, options: ExportOptions, reporter: ProgressReporter
) -> list[str]:
    """Exports from a sweep, an MLflow URI or an earlier export. Returns the lines of a summary."""
    if not (is_mlflow_uri(place) or is_sweep(place)):
        with found_model(place, trial) as model:
            return ship(model, destination, options, reporter.track, reporter.warn)
    find = download_checkpoint if is_mlflow_uri(place) else found_checkpoint
    with find(place, trial) as (kind, checkpoint):
        if kind != VISION:
            return export_checkpoint(checkpoint, destination, options)
        return ship(model_in(checkpoint), destination, options, reporter.track, reporter.warn)
