"""Starts a private Ray on this machine, or joins the user's."""

import io
import logging
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import ray

from hpo.core.environment import environment
from hpo.core.errors import InputError, StorageError
from hpo.core.hashing import digest
from hpo.engine import compat
from hpo.storage.folder import LOG

_LONGEST_TEMP_PATH = 14
"""Ray's sockets lie about 70 bytes below our scratch folder, and a socket's path may have 103."""

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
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
def connected(address: str | None, folder: Path) -> Iterator[Path]:
    """Yields a scratch folder. A Ray that this process has already initialised is used, and left running."""
    with ExitStack() as stack:
        scratch = stack.enter_context(_scratch(folder))
        stack.enter_context(_output_to(folder / LOG))
        stack.enter_context(environment(_SETTINGS))
        if not ray.is_initialized():
            stack.enter_context(_joining(address) if address else private_ray(scratch))
        yield scratch


@contextmanager
def _joining(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(f"--address {address}: give the head's HOST:PORT, or `auto`. A URL is for `hpo submit`.")
    try:
        ray.init(address, configure_logging=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"--address {address}: {error}\nRun this on a node of a running cluster.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def private_ray(scratch: Path) -> Iterator[None]:
    """A Ray that listens on 127.0.0.1, has a token of its own, and contacts nobody."""
    # A head asks the cloud metadata addresses where it runs, unless its HOME holds this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    head_only = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase(), "HPO_REAL_HOME": str(Path.home())}
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    earlier = set(psutil.Process().children())
    started: set[psutil.Process] = set()
    with environment(private), compat.loopback_only():
        compat.reload_auth_token()
        try:
            try:
                with environment(head_only):
                    compat.start_local_ray(scratch)
            finally:
                started = set(psutil.Process().children()) - earlier
            yield
        finally:
            processes = [member for process in started for member in _with_descendants(process)]
            ray.shutdown()
            for process in processes:  # Ray's agents outlive a shutdown by a minute.
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            compat.reload_auth_token()


def _with_descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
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

    def write(self, text: str) -> int:
        with suppress(OSError), self._path.open("a", errors="replace") as file:
            file.write(text)
        return len(text)
