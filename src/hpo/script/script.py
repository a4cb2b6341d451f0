"""One run of a script: what it was started with, and the sweeps that it has begun."""

import os
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hpo.config.document import Document
from hpo.config.secrets import redact
from hpo.config.settings import Settings, parse_settings
from hpo.core.errors import HpoError, InputError
from hpo.core.hashing import digest
from hpo.core.task import SCRIPT, TaskRecord
from hpo.function.task import resolve_metrics
from hpo.script.publishing import publish
from hpo.script.recorder import Recorder, require_same_search
from hpo.storage.folder import LEDGER, hold, output_folder
from hpo.storage.ledger import Ledger
from hpo.sweep.early_stop import obey_stop
from hpo.sweep.plan import tracking_uri_of
from hpo.sweep.reporter import ProgressReporter
from hpo.user_code.source_code import SourceCode, top_level_module

_SETTABLE = (
    "name",
    "accept_code",
    "budget.time",
    "budget.trials",
    "metric",
    "resources",
    "keep_checkpoints",
    "tracking",
)


class Refused(BaseException):
    """Carries an error of hpo's out through the script, whose `except Exception` must not take it for its own."""

    def __init__(self, error: HpoError) -> None:
        self.error = error


class Script:
    def __init__(
        self,
        path: Path,
        arguments: Sequence[str],
        output: Path | None,
        overrides: Sequence[str],
        address: str | None,
        reporter: ProgressReporter,
    ) -> None:
        if not path.is_file():
            raise InputError(f"There is no script {path}.")
        self.path, self.arguments, self.address, self.reporter = path, arguments, address, reporter
        self.code = SourceCode.read(f"{path.absolute()}:main", path.absolute().parent)
        self.modules = {"__main__", *map(top_level_module, self.code.files)}
        """The top-level names of the user's own modules."""
        description = shlex.join([path.name, *map(redact, arguments)])
        self.task = TaskRecord(SCRIPT, description, digest(path.name, list(arguments)), self.code.digest)
        # Other arguments make another search.
        name = path.stem.lstrip(".") + f"-{self.task.fingerprint[:6]}" * bool(arguments)
        self.document, self.settings = _read_settings(name, overrides)
        self.folder = output_folder(output) / self.settings.name
        """That of the first sweep."""
        self.recorders: list[Recorder] = []
        self._began = time.monotonic()
        self.is_interrupted = False
        self._unpublished: list[Recorder] = []
        self._tracking_uri = tracking_uri_of(self.settings)  # Before the script sets one for its own runs.
        self._environment, self._pid = dict(os.environ), os.getpid()
        self._searching = threading.Lock()
        self._publisher = ThreadPoolExecutor(1, "hpo-publishing")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Makes this the script's only run, and at the end waits for the reports and for MLflow."""
        require_same_search(Ledger(self.folder), self.task, self.settings, self.code)
        with hold(self.folder):
            try:
                yield
            finally:
                if self.is_own_process():
                    for recorder in self.recorders[-1:]:
                        recorder.close()
                    self._publisher.shutdown()
                    if not (self.folder / LEDGER).exists():
                        with suppress(OSError):
                            (self.folder / "lock").unlink()
                            self.folder.rmdir()

    def is_own_process(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._pid

    def begin_search(self) -> bool:
        """False for a search inside or beside another, which is left to its library. Else call `end_search` later."""
        if self.is_own_process() and self._searching.acquire(blocking=False):
            return True
        where = "inside or beside another" if self.is_own_process() else f"in the script's process {os.getpid()}"
        self.reporter.warn(f"A search that runs {where} is left as it is, and is not recorded.")
        return False

    def end_search(self) -> None:
        self._searching.release()

    def new_sweep(self, library: str) -> Recorder:
        """Opens the sweep of the script's next search. The second has the first's name with `-2`, and so on."""
        for recorder in self.recorders[-1:]:
            recorder.close()
        folder, lock = self.folder_of(len(self.recorders)), ExitStack()
        with refusing():
            obey_stop(folder, self._began)
            if self.recorders:
                lock.enter_context(hold(folder))
            settings = self.settings.model_copy(update={"name": folder.name})
            recorder = Recorder(folder, settings, self.task, self.code, library, self._tracking_uri, self.reporter)
        self.recorders.append(recorder)
        self._unpublished.append(recorder)
        published = self._publisher.submit(publish, self._unpublished, self._tracking_uri, lambda: self.is_interrupted)
        published.add_done_callback(lambda _: lock.close())
        return recorder

    def folder_of(self, index: int) -> Path:
        return self.folder.with_name(f"{self.folder.name}-{index + 1}") if index else self.folder

    def variables_for_workers(self) -> dict[str, str]:
        """What has been set in the environment since the start, but for what is Ray's to set."""
        changed = {name: value for name, value in os.environ.items() if self._environment.get(name) != value}
        variables = {name: value for name, value in changed.items() if not name.startswith(("RAY_", "CUDA_VISIBLE"))}
        return variables | ({"CUDA_VISIBLE_DEVICES": ""} if self.settings.resources.gpus_per_trial == 0 else {})


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except HpoError as error:
        raise Refused(error) from None


def _read_settings(name: str, overrides: Sequence[str]) -> tuple[Document, Settings]:
    # With `train`, the settings are checked as those of any sweep of the user's own code.
    document = Document({"name": name, "train": "script.py:main"}, "hpo run", Path.cwd())
    for assignment in overrides:
        key = assignment.partition("=")[0].strip()
        if key.startswith("tracking.register") or not any(f"{key}.".startswith(f"{each}.") for each in _SETTABLE):
            raise InputError(
                f"--set {redact(assignment)}: the script decides this. Its own arguments go after `--`, and --set "
                f"takes {', '.join(_SETTABLE)}."
            )
        document.override(assignment)
    settings = parse_settings(document)
    if settings.metric:
        resolve_metrics(document, settings)
    return document, settings.model_copy(update={"train": None})
