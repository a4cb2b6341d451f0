"""The mirror's process: follows the ledger, and tells the driver about it in JSON lines."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from hpo.store.ledger import Ledger
from hpo.tracking.faults import summary

_PASS_EVERY_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 20.0
_LONGEST_YIELD_SECONDS = 20


def main(folder: Path) -> None:
    to_driver = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a library prints is no message of ours.
    finishing = threading.Event()
    threading.Thread(target=_follow_driver, args=(finishing,), daemon=True).start()
    uri = os.environ.pop("MLFLOW_TRACKING_URI")

    def tell(**message: Any) -> None:
        print(json.dumps(message), file=to_driver)

    ledger, mirror, pause = Ledger(folder), None, _PASS_EVERY_SECONDS
    _yield_to_first_epoch(ledger, finishing)
    from hpo.tracking.mirror import Mirror

    while True:
        last = finishing.is_set()
        try:
            ledger.refresh()
            # The last pass, and one after a fault, trust nothing but what the server says it has.
            if mirror is None or last:
                mirror = Mirror(ledger, uri, tell)
            mirror.catch_up()
            pause = _PASS_EVERY_SECONDS
        except Exception as error:
            tell(behind=summary(error, uri))
            mirror, pause = None, min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if last:
            os._exit(0)
        finishing.wait(pause)


def _yield_to_first_epoch(ledger: Ledger, finishing: threading.Event) -> None:
    """Loading MLflow takes seconds of a core, which Ray and the workers need to start."""
    for _ in range(_LONGEST_YIELD_SECONDS):
        if any(trial.history for trial in ledger.trials) or finishing.wait(1):
            return
        ledger.refresh()


def _follow_driver(finishing: threading.Event) -> None:
    for _ in sys.stdin:
        finishing.set()
    os._exit(0)  # The driver is gone, and its successor will start a mirror of its own.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
