"""What becomes of a function's checkpoints. They are copied as they are, and never opened."""

from functools import partial
from pathlib import Path

from hpo.core.errors import InputError
from hpo.core.task import ExportOptions, TaskRecord
from hpo.core.trial import Trial
from hpo.storage.exporting import is_vacant, write_export
from hpo.storage.files import copy_folder


class FunctionOutputs:
    def copy_checkpoint(self, checkpoint: Path, folder: Path) -> None:
        copy_folder(checkpoint, folder)

    def pyfunc_model(self, checkpoint: Path) -> None:
        return None

    def report_sections(self, record: TaskRecord, winner: Trial | None, place: str) -> str:
        return ""


def export_checkpoint(checkpoint: Path, destination: Path, options: ExportOptions) -> list[str]:
    """Copies the checkpoint, and returns the lines of a summary."""
    if options not in (ExportOptions(), ExportOptions("safetensors")):
        raise InputError(
            "This sweep trained your own function, so hpo only copies its checkpoint. "
            "Remove --format, --int8, --recall and --accuracy."
        )
    # Nothing marks a folder as an earlier export, so none is replaced.
    if not is_vacant(destination):
        raise InputError(f"{destination} is not empty. Choose a new or empty folder.")
    paths = write_export(destination, partial(copy_folder, checkpoint))
    return [f"Wrote {', '.join(path.name for path in paths if len(path.parts) == 1)} to {destination}"]
