"""Where sweeps and their MLflow store are on disk, and the lock that gives each sweep one driver."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from hpo.core.errors import InputError, StorageError, suggest
from hpo.storage.files import write_atomically

LEDGER = "ledger.sqlite"
BUILDERS = "builders"
"""Where format 1 kept a copy of each builder's file. It is read, and never written."""
BACKBONES = "backbones"
PARENTS = "parents"
"""Copies of the checkpoints from which trials of `hpo add --from` start."""
FILES = "files"
"""The working folders of the trials that run the user's own code."""
SPLIT = "split.safetensors"
"""Which images a sweep trained, validated and tested on. An export has a copy."""
STARTER = "sweep.yaml"
LOG = "ray.log"
REPORT = "report.html"
_LOCK = "lock"
_LOCK_TRIES = 10

StrPath = str | os.PathLike[str]


def output_folder(output: StrPath | None = None) -> Path:
    return Path(output or os.environ.get("HPO_OUTPUT") or "experiments/runs").expanduser().absolute()


def sweep_folders(output: Path) -> list[Path]:
    return sorted(ledger.parent for ledger in output.glob(f"*/{LEDGER}"))


def files_folder(sweep_folder: Path, trial: int) -> Path:
    return sweep_folder / FILES / f"{trial:04d}"


def find_sweep(folder: StrPath, output: StrPath | None = None) -> Path:
    """Takes a sweep's folder, or its name in the output folder."""
    home = output_folder(output)
    for candidate in (Path(folder).expanduser(), home / folder):
        if (candidate / LEDGER).is_file():
            return candidate.resolve()
    names = [known.name for known in sweep_folders(home)]
    advice = suggest(Path(folder).name, names) if names else "Name the folder that `hpo run` printed."
    raise InputError(f"There is no sweep at {folder}, nor one of that name in {home}. {advice}")


def keep_copies(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes files into a sweep's folder, by their relative paths."""
    for name, content in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)
        except OSError as error:
            raise StorageError.at(folder / name, error.strerror) from None


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Makes this process the sweep's only driver. The system frees the lock when its holder dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Choose another --output.") from None
    _held.add(descriptor)
    try:
        _lock(folder, descriptor)
        with suppress(OSError):  # A full disk is reported by the ledger.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _let_go_in_child() -> None:
    """A process that a script has forked may outlive it, and would keep the lock."""
    while _held:
        os.close(_held.pop())


_held: set[int] = set()
os.register_at_fork(after_in_child=_let_go_in_child)


def _lock(folder: Path, descriptor: int) -> None:
    for _ in range(_LOCK_TRIES):
        try:
            if _try_lock(descriptor, fcntl.LOCK_EX):
                return
        except OSError as error:
            raise InputError(
                f"The file system of {folder} has no file locks ({error.strerror}), which keep two runs from spoiling "
                "one sweep. Choose an --output on another, or mount this one with locks, as with Lustre's `flock`."
            ) from None
        time.sleep(0.02)  # `status` takes the lock for an instant, to see whether it is free.
    raise _already_running(folder)


def is_held(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def require_free(folder: Path) -> None:
    if is_held(folder):
        raise _already_running(folder)


def _already_running(folder: Path) -> InputError:
    holder = (folder / _LOCK).read_text(errors="replace") or "another process"
    return InputError(
        f"{folder} is already being run by {holder}. Watch it with `hpo status`, stop that process, "
        "or start another sweep with --set name=NEW_NAME."
    )


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def mlflow_home(output: Path) -> Path:
    """The folder of the MLflow store that the sweeps in `output` share. No sweep's name can start with a dot."""
    return output.resolve() / ".mlflow"


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"


def embedded_uri(output: Path) -> str:
    return sqlite_uri(mlflow_home(output) / "mlflow.db")
