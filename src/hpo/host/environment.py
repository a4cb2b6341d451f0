"""Settings that last for a block, and that the processes started within it inherit."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
"""`timeout`, systemd, SLURM and a closing terminal send these to all of a command's processes at once."""


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that are started within the block never get `STOP_SIGNALS`, so the driver can end them in order."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
