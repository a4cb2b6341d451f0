"""The MLflow mirror as a process of its own, so that it can never hold training up.

`MirrorProcess` is the driver's end. `follow_ledger` runs in the process, and answers the driver in JSON lines.
"""

import json
import math
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpo.config.secrets import redact
from hpo.core.task import TaskOutputs
from hpo.host.cores import usable_cores
from hpo.host.environment import stop_signals_blocked
from hpo.storage.ledger import Ledger
from hpo.tracking.client import QUIET, is_outage, remedy, summary
from hpo.tracking.faults import PartlySentError

_LAST_PASS_SILENCE_SECONDS = 45
"""How long the last pass may go without a sign of progress."""
_HURRIED_SECONDS = 5
"""How long it may take in all once a signal has asked the sweep to stop."""
_PASS_EVERY_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 20.0
_LONGEST_DELAY_SECONDS = 20
_RUNS_ARE_BEHIND, _ARTIFACTS_ARE_BEHIND = "is not up to date", "gets the metrics, but not all files"


class MirrorProcess:
    def __init__(self, module: str, folder: Path, uri: str | None, warn: Callable[[str], None]) -> None:
        """Starts `python -m MODULE FOLDER`, which is to call `follow_ledger`."""
        self._warn, self._where = warn, redact(uri or "the output folder")
        self._warned: set[str] = set()
        self._run_ids: dict[int | None, str] = {}
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        with stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(folder)],
                # Not as an argument, where any user of the machine could read the credentials.
                env={**os.environ, **QUIET, "MLFLOW_TRACKING_URI": uri or ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the driver. The mirror ends when its input closes.
            )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def take_run_ids(self) -> dict[int | None, str]:
        """The ids that the ledger lacks, by trial number. The sweep's own is under None."""
        while not self._messages.empty():
            self._handle(self._messages.get())
        run_ids, self._run_ids = self._run_ids, {}
        return run_ids

    def close(self, hurry: Callable[[], bool], exit_at: float = math.inf) -> None:
        """Lets the mirror make a last pass, for as long as it makes progress and `exit_at`, a Unix time, allows."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"finish\n")
        deadline, hurried = time.monotonic() + _LAST_PASS_SILENCE_SECONDS, False
        while (self._reader.is_alive() or not self._messages.empty()) and time.monotonic() < deadline:
            if time.time() >= exit_at:
                break
            if not hurried and hurry():
                deadline, hurried = time.monotonic() + _HURRIED_SECONDS, True
            with suppress(queue.Empty):
                self._handle(message := self._messages.get(timeout=0.02))
                if not hurried:
                    deadline = time.monotonic() + _LAST_PASS_SILENCE_SECONDS + message.get("seconds", 0)
        late = self._reader.is_alive()
        self._process.kill()
        self._process.stdin.close()
        if (late and not hurried) or self._process.wait() > 0:
            cause = "the time budget ended first" if time.time() >= exit_at else "it did not answer"
            self._warn_behind(_RUNS_ARE_BEHIND, cause if late else "the mirror process failed", None)
        self._process.wait()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._messages.put(json.loads(line))

    def _handle(self, message: dict[str, Any]) -> None:
        if "run_id" in message:
            self._run_ids[message["trial"]] = message["run_id"]
        if "behind" in message:
            self._warn_behind(message["behind"], message["cause"], message["remedy"])
        if "warning" in message:
            self._warn_once(message["kind"], message["warning"])

    def _warn_behind(self, state: str, cause: str, remedy: str | None) -> None:
        """A fault without a `remedy` may pass by itself, and all such share one warning."""
        fault = f"MLflow at {self._where} {state}: {cause}. Training does not depend on it."
        if remedy is None:
            self._warn_once("behind", f"{fault} hpo tries again, at the latest on the next `hpo run`.")
        else:
            self._warn_once(state, f"{fault} {remedy}, and the next `hpo run` of this sweep sends what is missing.")

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._warn(text)


def follow_ledger(folder: Path, outputs_of: Callable[[str], TaskOutputs]) -> None:
    """Keeps MLflow up to date with the sweep in `folder` until the driver says to finish, or is gone."""
    to_driver = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a library prints is no message of ours.
    finishing = threading.Event()
    threading.Thread(target=_follow_driver, args=(finishing,), daemon=True).start()
    uri = os.environ.pop("MLFLOW_TRACKING_URI")

    def tell(**message: Any) -> None:
        os.write(to_driver, f"{json.dumps(message)}\n".encode())  # In one write, since two threads call this.

    _wait_for_a_spare_core(Ledger(folder), finishing)
    from hpo.tracking.mirror import Mirror

    def follow(
        send: Callable[[Mirror], None], state: str, ending: threading.Event, then: Callable[[], None] = lambda: None
    ) -> bool:
        """Makes a pass every few seconds, and a last one once `ending` is set. Returns whether that got to its end.

        `then` is called after each pass that does, even if MLflow has refused some of its parts.
        """
        ledger, mirror, pause, is_last, got_to_end = Ledger(folder), None, _PASS_EVERY_SECONDS, False, False
        while not is_last:
            is_last = ending.is_set()
            # The last pass, and one after a fault, trust nothing but what the server says it has.
            starts_afresh = mirror is None or is_last
            try:
                ledger.refresh()
                if mirror is None or is_last:
                    mirror = Mirror(ledger, outputs_of(ledger.sweep.task.kind), uri, tell)
                send(mirror)
                got_to_end, pause = True, _PASS_EVERY_SECONDS
            except Exception as error:
                got_to_end = isinstance(error, PartlySentError)
                if starts_afresh:  # Otherwise the next pass may mend it, as when a run was deleted meanwhile.
                    advice = None if is_outage(error) else remedy(error) or "Fix that"
                    cause = summary(error, uri) + (f" (for {error})" if got_to_end else "")
                    tell(behind=state, cause=cause, remedy=advice)
                mirror, pause = None, min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if got_to_end:
                then()
            ending.wait(pause)
        return got_to_end

    # Artifacts have a thread and a Mirror of their own, so that metrics and states never wait for them.
    runs_are_sent = threading.Event()
    uploader = threading.Thread(target=follow, args=(Mirror.send_artifacts, _ARTIFACTS_ARE_BEHIND, runs_are_sent))

    def start_uploader() -> None:
        if uploader.ident is None:
            uploader.start()

    if follow(Mirror.send_runs, _RUNS_ARE_BEHIND, finishing, then=start_uploader):
        runs_are_sent.set()
        uploader.join()
    os._exit(0)


def _wait_for_a_spare_core(ledger: Ledger, finishing: threading.Event) -> None:
    """Loading MLflow takes seconds of a core, which Ray needs to start, and then each worker.

    Trials use all the cores. So the best moment is while fewer workers are starting, and else after the first result.
    """
    for _ in range(_LONGEST_DELAY_SECONDS):
        has_spare_core = 0 < len(ledger.trials) < usable_cores()
        if has_spare_core or any(trial.history for trial in ledger.trials) or finishing.wait(1):
            return
        ledger.refresh()


def _follow_driver(finishing: threading.Event) -> None:
    for _ in sys.stdin:
        finishing.set()
    os._exit(0)  # The driver is gone, and its successor will start a mirror of its own.
