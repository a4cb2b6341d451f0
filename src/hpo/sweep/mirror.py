"""The entry point of the MLflow mirror's process: `python -m hpo.sweep.mirror FOLDER`."""

import sys
from pathlib import Path

from hpo.sweep.tasks import outputs_of
from hpo.tracking.process import follow_ledger

if __name__ == "__main__":
    follow_ledger(Path(sys.argv[1]), outputs_of)
