"""Ctrl-C and SIGTERM, held back until the driver is at a point where it can stop cleanly."""

import signal
import threading
from types import FrameType
from typing import Self

from hpo.core.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class SignalHandler:
    def __init__(self) -> None:
        self.received = False
        # Only the main thread can have handlers. A sweep in another thread leaves signals to its host.
        main = threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.getsignal(number) for number in _SIGNALS if main}
        if self._previous.get(signal.SIGHUP) == signal.SIG_IGN:  # Under `nohup`.
            del self._previous[signal.SIGHUP]

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def listen(self) -> None:
        """To be called again after Ray starts, since it replaces the handler of SIGTERM."""
        for number in self._previous:
            signal.signal(number, self._on_signal)

    def check(self) -> None:
        if self.received:
            raise Interrupted

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received = True
