"""Chooses the task of a sweep. The sweep's parts know only the protocols in `hpo.core.task`."""

from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.task import VISION, Task, TaskOutputs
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
