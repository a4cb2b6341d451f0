"""Carries checkpoints and heartbeats from workers to the driver's machine, so that they need no disk in common.

Heartbeats and mid-epoch snapshots stay out of the ledger, so that it grows with results and not with time.
"""

import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from hpo.core.errors import StorageError
from hpo.core.job import FileContent, Heartbeat, Job, Phase, Progress
from hpo.core.trial import Result, Trial
from hpo.storage.checkpoints import Checkpoints
from hpo.storage.files import create_file, is_executable, paths_in
from hpo.storage.folder import LEDGER, files_folder
from hpo.storage.ledger import Ledger

CHUNK_BYTES = 32 * 2**20
"""The files of a folder travel in parts of this size, so that a checkpoint need not fit in memory."""
_HEARTBEAT_SECONDS = 0.5
_BUDGET_READ_EVERY_SECONDS = 2

Heartbeats = dict[tuple[int, int], Heartbeat]
"""The latest heartbeat of each job that has sent one, by its trial and attempt."""


class _Entry(NamedTuple):
    """A file or a subfolder of a checkpoint."""

    path: Path
    is_folder: bool
    size: int
    executable: bool


def _entries(folder: Path) -> list[_Entry]:
    return [
        _Entry(path, (folder / path).is_dir(), (folder / path).stat().st_size, is_executable(folder / path))
        for path in paths_in(folder)
    ]


def _chunks(folder: Path, entry: _Entry) -> Iterator[tuple[bytes, int]]:
    """The parts of a file, each with its offset."""
    with (folder / entry.path).open("rb") as file:
        for offset in range(0, max(1, entry.size), CHUNK_BYTES):
            yield file.read(CHUNK_BYTES), offset


class CheckpointActor:
    """The only writer of checkpoint files. The engine runs it as a Ray actor on the driver's node."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._locks: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._superseded: dict[int, int] = {}
        self._heartbeats: queue.SimpleQueue[tuple[tuple[int, int], Heartbeat]] = queue.SimpleQueue()
        self._ledger: Ledger | None = None
        self._ledger_lock = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls one of the methods below. A StorageError is returned, since Ray would wrap one that is raised."""
        try:
            return getattr(self, method)(*arguments)
        except StorageError as error:
            return error

    def stage_folder(self, trial: int, attempt: int, path: str) -> None:
        with self._writing(trial, attempt):
            self._checkpoints.stage_folder(trial, attempt, path)

    def stage(self, trial: int, attempt: int, path: str, content: bytes, offset: int, executable: bool) -> None:
        with self._writing(trial, attempt):
            self._checkpoints.stage(trial, attempt, path, content, offset, executable)

    def save(
        self, trial: int, attempt: int, progress: Progress, files: Mapping[str, FileContent]
    ) -> tuple[Result, ...]:
        with self._writing(trial, attempt):
            for name, content in files.items():
                self._checkpoints.stage(trial, attempt, name, content)
            return self._checkpoints.commit(trial, attempt, progress)

    def save_snapshot(
        self, trial: int, attempt: int, history: tuple[Result, ...], state: FileContent
    ) -> tuple[Result, ...]:
        """Returns `history`, as `save` does."""
        with self._writing(trial, attempt):
            self._checkpoints.save_snapshot(trial, len(history), state)
        return history

    def sweep_folder(self) -> Path:
        return self._checkpoints.sweep_folder

    def keep_file(self, trial: int, attempt: int, path: Path, content: bytes, offset: int) -> None:
        """Writes a file, or its next part, into the trial's working folder."""
        with self._writing(trial, attempt):
            target = files_folder(self._checkpoints.sweep_folder, trial) / path
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("ab" if offset else "wb") as file:
                file.write(content)

    def read_snapshot(self, trial: int, results: int) -> bytes | None:
        return self._checkpoints.read_snapshot(trial, results)

    def heartbeat(self, trial: int, attempt: int, heartbeat: Heartbeat) -> bool:
        """Returns whether the driver still wants the job."""
        self._heartbeats.put(((trial, attempt), heartbeat))
        return attempt > self._superseded.get(trial, -1)

    def take_heartbeats(self) -> Heartbeats:
        """Those that have come since the last call."""
        return dict(self._heartbeats.get() for _ in range(self._heartbeats.qsize()))

    def now(self) -> float:
        """The Unix time on the driver's machine."""
        return time.time()

    def trials_since(self, revision: int) -> tuple[int, list[Trial]]:
        with self._current_ledger() as ledger:
            return ledger.revision, ledger.trials_since(revision)

    def budget_seconds(self) -> float | None:
        with self._current_ledger() as ledger:
            return ledger.sweep.settings.budget.time

    def entries(self, trial: int, name: str) -> list[_Entry]:
        return _entries(self._checkpoints.path(trial, name))

    def read(self, trial: int, path: str, offset: int = 0, size: int = -1) -> bytes:
        with self._checkpoints.path(trial, path).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def supersede(self, trial: int, attempt: int) -> None:
        """Refuses whatever this attempt still sends: a worker that was given up for dead may only be cut off."""
        with self._locks[trial]:
            self._superseded[trial] = attempt

    @contextmanager
    def _current_ledger(self) -> Iterator[Ledger]:
        with self._ledger_lock:
            self._ledger = self._ledger or Ledger(self._checkpoints.sweep_folder)
            self._ledger.refresh()
            yield self._ledger

    @contextmanager
    def _writing(self, trial: int, attempt: int) -> Iterator[None]:
        with self._locks[trial]:
            if attempt <= self._superseded.get(trial, -1):
                raise StorageError(f"Another worker has taken over trial {trial}.")
            try:
                yield
            except OSError as error:
                raise StorageError.at(self._checkpoints.folder(trial), error.strerror) from None


class CheckpointClient:
    """The CheckpointIO of one job. `submit` passes its arguments to `CheckpointActor.call`, and does not wait."""

    def __init__(self, submit: Callable[..., Future[Any]], job: Job) -> None:
        self._submit, self._trial, self._attempt = submit, job.trial, job.attempt
        self._history = job.history
        self._sender = ThreadPoolExecutor(1, "hpo-checkpoints")
        self._in_flight: Future[Any] | None = None
        self._next_heartbeat_at = 0.0
        self._budget_seconds = job.deadline.budget_seconds if job.deadline else None
        self._budget_read_at = time.monotonic()

    def begin(self) -> bool:
        """Tells the driver that a worker has the job. False if the driver gave it up while it waited for one."""
        return bool(_result(self._submit("heartbeat", self._trial, self._attempt, Heartbeat(Phase.STARTING))))

    def heartbeat(self, describe: Callable[[], Heartbeat]) -> None:
        if time.monotonic() >= self._next_heartbeat_at:
            self._submit("heartbeat", self._trial, self._attempt, describe())
            self._next_heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS

    def trials_since(self, revision: int) -> tuple[int, list[Trial]]:
        latest, trials = _result(self._submit("trials_since", revision))
        return latest, trials

    def budget_seconds(self) -> float | None:
        if time.monotonic() - self._budget_read_at >= _BUDGET_READ_EVERY_SECONDS:
            self._budget_seconds, self._budget_read_at = _result(self._submit("budget_seconds")), time.monotonic()
        return self._budget_seconds

    def read(self, name: str) -> bytes:
        return bytes(_result(self._submit("read", self._trial, name)))

    def download(self, name: str, destination: Path) -> None:
        destination.mkdir(parents=True)
        for entry in _result(self._submit("entries", self._trial, name)):
            if entry.is_folder:
                (destination / entry.path).mkdir()
                continue
            with create_file(destination / entry.path, executable=entry.executable) as file:
                for offset in range(0, entry.size, CHUNK_BYTES):
                    file.write(_result(self._submit("read", self._trial, f"{name}/{entry.path}", offset, CHUNK_BYTES)))

    def upload(self, source: Path, name: str) -> bool:
        self.finish_saving()  # A commit clears the staging folder.
        entries = _entries(source)
        for entry in entries:
            place = (self._trial, self._attempt, f"{name}/{entry.path}")
            if entry.is_folder:
                _result(self._submit("stage_folder", *place))
                continue
            for content, offset in _chunks(source, entry):
                _result(self._submit("stage", *place, content, offset, entry.executable))
        return bool(entries)

    @contextmanager
    def working_folder(self, scratch: Path) -> Iterator[Path]:
        sweep_folder = _result(self._submit("sweep_folder"))
        is_shared = os.access(sweep_folder / LEDGER, os.W_OK)
        folder = files_folder(sweep_folder if is_shared else scratch, self._trial)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        finally:
            for entry in () if is_shared else (each for each in _entries(folder) if not each.is_folder):
                for chunk in _chunks(folder, entry):
                    _result(self._submit("keep_file", self._trial, self._attempt, entry.path, *chunk))
            with suppress(OSError):  # Only an empty folder is removed.
                folder.rmdir()

    def begin_saving(self, progress: Progress, files: Mapping[str, Callable[[], FileContent]]) -> None:
        self._begin_write("save", progress, lambda: {name: content() for name, content in files.items()})

    def begin_snapshot(self, state: Callable[[], FileContent]) -> None:
        self._begin_write("save_snapshot", self.finish_saving(), state)

    def read_snapshot(self) -> bytes | None:
        state: bytes | None = _result(self._submit("read_snapshot", self._trial, len(self._history)))
        return state

    def finish_saving(self) -> tuple[Result, ...]:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            self._history = _result(in_flight)
        return self._history

    def _begin_write(self, method: str, record: object, content: Callable[[], object]) -> None:
        """Even `submit` takes long for large files, since it copies them."""
        self._in_flight = self._sender.submit(
            lambda: self._submit(method, self._trial, self._attempt, record, content()).result()
        )


def _result(future: Future[Any]) -> Any:
    result = future.result()
    if isinstance(result, StorageError):
        raise result
    return result
