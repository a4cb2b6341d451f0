"""Carries `hpo stop` to a run that is still starting, and so holds no lock yet and may have no ledger.

The request is a time, in a file in the cache. Only a run that began before that time obeys it.
"""

import time
from contextlib import suppress
from pathlib import Path

from hpo.core.errors import Interrupted
from hpo.core.hashing import digest
from hpo.datasets.cache import cache_folder


def request_stop(folder: Path) -> None:
    with suppress(OSError):
        _file_of(folder).parent.mkdir(parents=True, exist_ok=True)
        _file_of(folder).write_text(repr(time.time()))


def obey_stop(folder: Path, began: float) -> None:
    """Interrupts the run that began at this `time.monotonic`, if it has been asked to stop since."""
    with suppress(OSError, ValueError):
        if time.time() - float(_file_of(folder).read_text()) < time.monotonic() - began:
            raise Interrupted


def _file_of(folder: Path) -> Path:
    return cache_folder() / "stops" / digest(str(folder.resolve()))
