"""An on-disk cache of what a frozen backbone makes of each image, shared by all trials and sweeps on a machine.

Each entry is one sparse file under features/, with a record for each image: a checksum, then the values. A record that
was never written, or only partly, fails its checksum and is computed again. So a kill needs no cleaning up, and a
failed write costs only time.
"""

import fcntl
import os
import shutil
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.cache import cache_folder

_LIMIT_VARIABLE, _DEFAULT_GIGABYTES = "HPO_FEATURE_CACHE_GB", 10
_CHECKSUM_BYTES = 4


def limit_bytes() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(
        f"{_LIMIT_VARIABLE} is {text!r}. Set it to a number of gigabytes, such as 20, or to 0 for no cache."
    )


class FeatureCache:
    """The records of one entry, by row. An entry that does not fit, or cannot be written, stores nothing."""

    def __init__(self, key: str, rows: int, row_bytes: int) -> None:
        self._record_bytes = _CHECKSUM_BYTES + row_bytes
        self._descriptor: int | None = None
        path, size = cache_folder() / "features" / key, rows * self._record_bytes
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if _make_room(path, size):
                self._descriptor = descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, descriptor)
                os.ftruncate(descriptor, size)
                os.utime(descriptor)

    def has(self, row: int) -> bool:
        """Whether the row has been written. Unlike `read`, this does not verify it."""
        return any(self._read(row, _CHECKSUM_BYTES))

    def read(self, row: int) -> bytes | None:
        record = self._read(row, self._record_bytes)
        values = record[_CHECKSUM_BYTES:]
        return values if record[:_CHECKSUM_BYTES] == _checksum(row, values) else None

    def write(self, row: int, values: bytes) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.pwrite(self._descriptor, _checksum(row, values) + values, row * self._record_bytes)

    @contextmanager
    def claim(self, rows: Iterable[int], most: int) -> Iterator[list[int]]:
        """Locks up to `most` of the rows that no other process is computing, and yields them.

        The system frees the locks of a process that dies.
        """
        claimed: list[int] = []
        try:
            for row in rows:
                if self._lock(row, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    claimed.append(row)
                if len(claimed) == most:
                    break
            yield claimed
        finally:
            for row in claimed:
                self._lock(row, fcntl.LOCK_UN)

    def _read(self, row: int, size: int) -> bytes:
        return b"" if self._descriptor is None else os.pread(self._descriptor, size, row * self._record_bytes)

    def _lock(self, row: int, operation: int) -> bool:
        try:
            if self._descriptor is not None:
                fcntl.lockf(self._descriptor, operation, 1, row)
        except (BlockingIOError, PermissionError):  # POSIX allows either for a lock that is held.
            return False
        return True


def _checksum(row: int, values: bytes) -> bytes:
    """Never zero, which is what an unwritten record reads as."""
    return (zlib.crc32(values, row) or 1).to_bytes(_CHECKSUM_BYTES)


def _make_room(entry: Path, size: int) -> bool:
    """Deletes the entries that were used longest ago until this one fits. False if it cannot.

    Entries count at their full size, however few of their records are written. Together they stay within the limit,
    and within half of the disk space that they could have.
    """
    statuses = {}
    for path in entry.parent.iterdir():
        with suppress(FileNotFoundError):  # Another worker is making room too.
            statuses[path] = path.stat()
    on_disk = sum(512 * status.st_blocks for status in statuses.values())
    room = min(limit_bytes(), (shutil.disk_usage(entry.parent).free + on_disk) / 2) - size
    if room < 0:
        return False
    for path in sorted(statuses.keys() - {entry}, key=lambda path: -statuses[path].st_mtime_ns):
        room -= statuses[path].st_size
        if room < 0:
            path.unlink(missing_ok=True)
    return True
