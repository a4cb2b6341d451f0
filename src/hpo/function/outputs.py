"""What becomes of a function's checkpoints. They are copied as they are, and never opened."""

from functools import partial
from pathlib import Path

from hpo.core.errors import InputError
from hpo.core.task import TaskRecord
from hpo.core.trial import Trial
from hpo.storage.exporting import is_vacant, write_export
from hpo.storage.files import copy_folder


class FunctionOutputs:
    def copy_checkpoint(self, checkpoint: Path, folder: Path) -> None:
        copy_folder(checkpoint, folder)

    def export(self, checkpoint: Path, destination: Path, *, format: str) -> list[str]:
        if format != "safetensors":
            raise InputError(
                f"This sweep trained your own function, so hpo cannot make {format} of it. Remove --format."
            )
        # Nothing marks a folder as an earlier export, so none is replaced.
        if not is_vacant(destination):
            raise InputError(f"{destination} is not empty. Choose a new or empty folder.")
        paths = write_export(destination, partial(copy_folder, checkpoint))
        return [path.name for path in paths if len(path.parts) == 1]

    def pyfunc_model(self, checkpoint: Path) -> None:
        return None

    def report_sections(self, record: TaskRecord, winner: Trial | None) -> str:
        return ""
