"""Notices that a running sweep's file has been saved, and plans the sweep anew from it."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpo.config.document import MAX_BYTES, Document, read_document
from hpo.core.errors import InputError
from hpo.storage.folder import StrPath
from hpo.sweep.plan import Plan, make_plan, read_sweep
from hpo.sweep.reporter import ProgressReporter

_LOOK_EVERY_SECONDS = 0.5


class FileWatcher:
    def __init__(
        self, file: Path, overrides: Sequence[str], output: StrPath | None, reporter: ProgressReporter
    ) -> None:
        """To be made before the sweep file is read, so that no edit goes unseen."""
        self._file, self._output, self._reporter = file.absolute(), output, reporter
        self._overrides = overrides
        self._planned = self._seen = self._content()
        """The file's content when it was last planned from, and when it was last looked at."""
        self._original = read_document(file) if self._seen is not None else Document({}, "", Path())
        self._looked_at = 0.0
        self._planning: Future[Plan] | None = None

    def new_plan(self, *, wait: bool = False) -> Plan | None:
        """The plan of an edit, once. Raises an HpoError if the edited file is no good.

        Planning may take seconds, and goes on in a thread unless the caller would `wait`.
        """
        if self._planning is None and (wait or time.monotonic() - self._looked_at >= _LOOK_EVERY_SECONDS):
            earlier, self._seen, self._looked_at = self._seen, self._content(), time.monotonic()
            # An editor may be halfway through saving it, so it has to look the same twice.
            if self._seen not in (None, self._planned) and (wait or self._seen == earlier):
                self._planned, self._planning = self._seen, Future()
                threading.Thread(target=self._plan, args=(self._planning,), daemon=True).start()
        if self._planning is None or not (wait or self._planning.done()):
            return None
        planning, self._planning = self._planning, None
        return planning.result()

    def _content(self) -> bytes | None:
        with suppress(OSError):
            if self._file.is_file():  # A pipe can be read only once.
                with self._file.open("rb") as file:
                    return file.read(MAX_BYTES + 1)
        return None

    def _plan(self, planning: Future[Plan]) -> None:
        try:
            document = read_document(self._file)
            # A key that has been edited in the file goes before the command's `--set` for it.
            kept = [each for each in self._overrides if _value_of(each, document) == _value_of(each, self._original)]
            quiet = _QuietReporter(self._reporter)
            plan = make_plan(*read_sweep(document, kept), quiet, self._output)
            plan.task.prepare(quiet.note)
            planning.set_result(plan)
        except Exception as error:
            planning.set_exception(error if isinstance(error, InputError) else InputError(repr(error)))


def _value_of(assignment: str, document: Document) -> Any:
    with suppress(LookupError, TypeError):
        return document.value_at(tuple(assignment.partition("=")[0].strip().split(".")))
    return None


class _QuietReporter(ProgressReporter):
    """Passes on only the warnings that the run has not given yet."""

    def __init__(self, reporter: ProgressReporter) -> None:
        super().__init__()
        self._reporter = reporter

    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        self._reporter.warn(message)

    def track(self, items: Iterable[Any], total: int, title: str) -> Iterable[Any]:
        return items
