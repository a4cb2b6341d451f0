"""Starts a private Ray on this machine, or joins the user's."""

import io
import itertools
import logging
import os
import secrets
import shutil
import site
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray

from hpo.config.secrets import redact
from hpo.core.errors import HpoError, InputError, StorageError
from hpo.core.hashing import digest
from hpo.engine import compat
from hpo.engine.interface import NO_USAGE_STATS
from hpo.host.environment import environment, stop_signals_blocked
from hpo.storage.folder import LOG

_LONGEST_TEMP_PATH = 14
"""Ray's sockets lie about 70 bytes below our scratch folder, and a socket's path may have 103."""

START_SECONDS, _START_ATTEMPTS = 120, 3
_LOGGED_LINES = 20
LONGEST_LOG_BYTES = 10_000_000
"""A longer log is renamed to `ray.log.1`, in place of the one before."""

_LONGER_TIMEOUTS = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_raylet_client_num_connect_attempts": "120",
}
_SETTINGS = {
    **NO_USAGE_STATS,
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    # Tune's own logs and snapshots would duplicate the ledger, and nothing reads them.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",
}


def is_joined(address: str | None) -> bool:
    """Whether the sweep runs on a Ray that somebody else started."""
    return address is not None or ray.is_initialized()


@contextmanager
def connected(address: str | None, folder: Path, warn: Callable[[str], None]) -> Iterator[Path]:
    """Yields a scratch folder. A Ray that this process has already initialised is used, and left running."""
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_for(folder))
        stack.enter_context(_output_to(folder / LOG))
        users_own = {"HPO_CHDIR_TO_TRIAL_DIR": os.environ.get("RAY_CHDIR_TO_TRIAL_DIR", "1")}
        stack.enter_context(environment(_SETTINGS | users_own))
        if not ray.is_initialized():
            stack.enter_context(joining(address, configure_logging=False) if address else private_ray(scratch, warn))
        yield scratch


@contextmanager
def joining(address: str, **options: Any) -> Iterator[Any]:
    if "://" in address:
        raise InputError(
            f"--address {redact(address)}: give the head's HOST:PORT, or `auto`. A URL is for `hpo submit`."
        )
    try:
        context = ray.init(address, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"--address {address}: {error}\nRun this on a node of a running cluster.") from None
    try:
        yield context
    finally:
        ray.shutdown()


@contextmanager
def private_ray(
    scratch: Path, warn: Callable[[str], None] = print, script_options: Mapping[str, Any] | None = None
) -> Iterator[Any]:
    """A Ray that listens on 127.0.0.1, has a token of its own, and contacts nobody. Yields what `ray.init` returns.

    `script_options` are the arguments that a script has given to `ray.init`.
    """
    # A head asks the cloud metadata addresses where it runs, unless its HOME holds this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    head_only = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    private |= {name: os.environ.get(name, value) for name, value in _LONGER_TIMEOUTS.items()}
    with environment(private), compat.loopback_only():
        compat.reload_auth_token()
        try:
            with compat.dashboard_started_with(head_only):
                context, started = _start(scratch, warn, script_options)
            try:
                yield context
            finally:
                _stop(started)
        finally:
            compat.reload_auth_token()


def _start(
    scratch: Path, warn: Callable[[str], None], script_options: Mapping[str, Any] | None
) -> tuple[Any, set[psutil.Process]]:
    """Returns Ray's context and processes. On a busy machine a start can take minutes, or fail the first time."""
    for attempt in itertools.count(1):
        earlier = set(psutil.Process().children())
        try:
            # hpo's own workers unblock the signals again, and a script's would not.
            with stop_signals_blocked() if script_options is None else nullcontext():
                context = compat.start_local_ray(scratch, START_SECONDS, script_options or {})
        except BaseException as error:
            _stop(set(psutil.Process().children()) - earlier)
            if not isinstance(error, Exception) or (script_options and isinstance(error, TypeError | ValueError)):
                raise
            _log_failed_start(error, scratch)
            cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")[:200]
            if attempt == _START_ATTEMPTS:
                raise HpoError(
                    f"Ray did not start in {attempt} attempts: {cause}. The load is {os.getloadavg()[0]:.1f} on "
                    f"{os.cpu_count()} cores, and {LOG} in the sweep's folder has Ray's own messages. Nothing is lost: "
                    "run the same command again once the machine is less busy."
                ) from None
            warn(f"Ray did not start: {cause}. Trying again.")
        else:
            break
    return context, set(psutil.Process().children()) - earlier


def _stop(started: set[psutil.Process]) -> None:
    """Kills Ray's processes before it waits for them. They get no SIGTERM, and its agents outlive a shutdown."""
    processes = [member for process in started for member in _with_descendants(process)]
    compat.shut_down_ray(partial(_kill, processes))


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _log_failed_start(error: Exception, scratch: Path) -> None:
    traceback.print_exception(error)
    for log in sorted(scratch.glob("session_latest/logs/*.*")):
        if log.is_file() and (lines := log.read_text(errors="replace").splitlines()[-_LOGGED_LINES:]):
            print(f"The end of {log.name}:", *lines, sep="\n")


def _with_descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


@contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    temp = Path(tempfile.gettempdir())
    if len(os.fsencode(temp)) > _LONGEST_TEMP_PATH:
        temp = Path("/tmp")
    prefix = f"hpo-{digest(str(folder))[:8]}"
    for stale in temp.glob(f"{prefix}*"):  # Left by a killed run of this sweep, whose lock we now hold.
        shutil.rmtree(stale, ignore_errors=True)
    try:
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=temp))
    except OSError as error:
        raise StorageError.at(temp, error.strerror) from None
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Sends Ray's and Tune's output, and whatever the workers print, to a file."""
    with _LogFile(path) as log, redirect_stdout(log), redirect_stderr(log), ExitStack() as stack:
        for name in ("ray", "ray.tune", "ray.train", "ray.air"):
            logger = logging.getLogger(name)
            stack.enter_context(patch.object(logger, "handlers", [logging.StreamHandler(log)]))
            stack.enter_context(patch.object(logger, "propagate", False))
        yield


class _LogFile(io.TextIOBase):
    """A log that ignores write errors. The ledger reports a full disk, and Ray should not fail in a print."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.write("")

    def write(self, text: str) -> int:
        with suppress(OSError), self._path.open("a", errors="replace") as file:
            file.write(text[-LONGEST_LOG_BYTES:])
            if file.tell() > LONGEST_LOG_BYTES:
                self._path.replace(f"{self._path}.1")
                self._path.touch()
        return len(text)
