"""Joins the MLflow mirror to the tasks. `python -m hpo.sweep.mirror FOLDER` is the process that follows a run."""

import sys
from collections.abc import Callable
from pathlib import Path

from hpo.core.errors import HpoError
from hpo.host.environment import environment
from hpo.storage.folder import is_held, sweep_folders
from hpo.storage.ledger import Ledger
from hpo.sweep.tasks import outputs_of
from hpo.tracking.client import QUIET
from hpo.tracking.faults import PartlySentError
from hpo.tracking.process import follow_ledger


def fill_store(output: Path, note: Callable[[str], None]) -> None:
    """Sends the sweeps that the output folder's store lacks, as it does after a move. A running one sends itself."""
    with environment(QUIET):
        from hpo.tracking.mirror import Mirror

        for folder in sweep_folders(output):
            try:
                ledger = Ledger(folder)
                if ledger.sweep.settings.tracking.uri or is_held(folder):
                    continue
                mirror = Mirror(ledger, outputs_of(ledger.sweep.task.kind), "", lambda **progress: None)
                if not mirror.was_sent:
                    note(f"Sending {folder.name} to MLflow...")
                    mirror.send_runs()
                    mirror.send_artifacts()
            except (HpoError, PartlySentError) as error:
                note(f"warning: {folder.name} is not wholly in MLflow: {error}")


if __name__ == "__main__":
    follow_ledger(Path(sys.argv[1]), outputs_of)
