"""What becomes of an image sweep's checkpoints: files for MLflow, and sections of the report."""

from pathlib import Path

from hpo.core.task import PyfuncModel, TaskRecord
from hpo.core.trial import Trial
from hpo.inference.model_folder import StoredModel
from hpo.inference.serving import pyfunc_model
from hpo.vision.finding import model_in


class VisionOutputs:
    def copy_checkpoint(self, checkpoint: Path, folder: Path) -> None:
        model_in(checkpoint).copy_to(folder)

    def pyfunc_model(self, checkpoint: Path) -> PyfuncModel:
        return pyfunc_model(StoredModel.at(checkpoint))

    def report_sections(self, record: TaskRecord, winner: Trial | None, place: str) -> str:
        from hpo.vision.report import render_sections

        return render_sections(record.details["classes"], winner, place)
