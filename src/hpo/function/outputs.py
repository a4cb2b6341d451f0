"""What becomes of a function's checkpoints. They are copied as they are, and never opened."""

import shutil
import tempfile
from pathlib import Path

from hpo.core.errors import InputError
from hpo.core.task import TaskRecord
from hpo.core.trial import Trial


class FunctionOutputs:
    def copy_checkpoint(self, checkpoint: Path, folder: Path) -> None:
        try:
            shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
        except shutil.Error as error:  # copytree collects the errors of single files.
            raise (OSError if checkpoint.exists() else FileNotFoundError)(str(error)) from None

    def export(self, checkpoint: Path, destination: Path, *, onnx: bool) -> list[str]:
        if onnx:
            raise InputError("This sweep trained your own function, so hpo cannot make ONNX of it. Remove --format.")
        # Nothing marks a folder as an earlier export, so none is replaced.
        if destination.is_file() or any(destination.glob("*")):
            raise InputError(f"{destination} is not empty. Choose a new or empty folder.")
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".export-") as staging:
                self.copy_checkpoint(checkpoint, copied := Path(staging, "checkpoint"))
                destination.mkdir(exist_ok=True)
                return [path.replace(destination / path.name).name for path in sorted(copied.iterdir())]
        except OSError as error:
            raise InputError(
                f"{destination} cannot be written: {error.strerror or error}. Choose another folder."
            ) from None

    def pyfunc_model(self, checkpoint: Path) -> None:
        return None

    def report_sections(self, record: TaskRecord, winner: Trial | None) -> str:
        return ""
