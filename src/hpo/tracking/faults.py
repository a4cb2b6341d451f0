"""Lets a pass of the mirror go on after MLflow has refused one of its parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class PartlySentError(Exception):
    """A pass sent all but some parts. The message names the first of those, and the cause is its error."""


class Faults:
    """The faults of one pass. `check_server` raises if the server is down, in which case the pass ends at once."""

    def __init__(self, check_server: Callable[[], object]) -> None:
        self._check_server = check_server
        self._first: tuple[str, Exception] | None = None

    @contextmanager
    def deferred(self, part: str) -> Iterator[None]:
        """Holds back the block's error until `raise_first`. `part` says what the block sends, such as `trial 3`."""
        try:
            yield
        except Exception as error:  # Each of MLflow's stores refuses with its own library's errors.
            self._check_server()
            self._first = self._first or (part, error)

    def raise_first(self) -> None:
        if self._first:
            part, error = self._first
            raise PartlySentError(part) from error
