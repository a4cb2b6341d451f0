"""Carries out a sweep's jobs in a worker, by running the user's program once for each."""

import os
import pty
import signal
import socket
import subprocess
import sys
import tempfile
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hpo.command import guard
from hpo.command.arguments import arguments_for
from hpo.command.output import OutputReader
from hpo.command.settings import WorkerSettings, search_path
from hpo.config.secrets import redact
from hpo.core.errors import StorageError
from hpo.core.job import CheckpointIO, Job, JobResult, JobStatus
from hpo.core.task import WorkerResources
from hpo.function.call import FunctionCall
from hpo.function.reports import BadMetricsError, ProgramError

_LOG, _WORK = "log.txt", "work"


class CommandRunner:
    def __init__(self, settings: WorkerSettings, resources: WorkerResources) -> None:
        self._settings, self._resources = settings, resources

    def run(self, job: Job, checkpoints: CheckpointIO, should_continue: Callable[[], bool]) -> JobResult:
        reader = OutputReader(self._settings.metrics, job.config)
        try:
            with ExitStack() as stack:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._resources.scratch)))
                folder = stack.enter_context(checkpoints.working_folder(scratch))
                stack.enter_context(_linked_to(self._project_folder(), folder / _WORK))
                call = FunctionCall(job, checkpoints, should_continue, self._settings.name, scratch)
                call.sets_own_length = True
                result = call.run(partial(self._run_program, call, reader, job, folder, scratch))
        except (OSError, StorageError) as error:
            return JobResult(JobStatus.NOT_SAVED, f"The folder of trial {job.trial} cannot be written: {error}")
        return replace(result, warning=reader.warning())

    def _project_folder(self) -> Path:
        """The sweep file's folder. A node that lacks it gets one with the program's Python files."""
        settings = self._settings
        if settings.folder.is_dir() and all((settings.folder / name).exists() for name in settings.sources):
            return settings.folder
        copy = self._resources.scratch / "project" / "code"
        copy.mkdir(parents=True, exist_ok=True)
        for name, source in settings.sources.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(source)
        return copy

    def _run_program(self, call: FunctionCall, reader: OutputReader, job: Job, folder: Path, scratch: Path) -> None:
        settings = self._settings
        arguments = arguments_for(
            settings.command, job.config, settings.nested, settings.variables, scratch / "args.json"
        )
        with _started(arguments, folder / _WORK, self._environment(job, folder)) as (program, terminal):
            with (folder / _LOG).open("ab", buffering=0) as log:
                for output in _output_of(terminal):
                    log.write(output)
                    for result in reader.read(output):
                        call.report(result, None)
            code = program.wait()
        ending = f"The end of {folder / _LOG}:\n{redact(reader.last_lines)}"
        if code:
            name = signal.strsignal(code - 128) if 128 < code < 128 + signal.NSIG else None
            raise ProgramError(f"{settings.name} ended with exit code {code}{f' ({name})' if name else ''}. {ending}")
        if not call.epochs_done:
            raise BadMetricsError(f"{settings.name} gave no result. {reader.missing_metric()} {ending}")

    def _environment(self, job: Job, folder: Path) -> dict[str, str]:
        port = str(_free_port())
        variables = {
            "PATH": search_path(),
            "PWD": str(folder / _WORK),
            "HPO_TRIAL": str(job.trial),
            "HPO_TRIAL_DIR": str(folder),
            "HPO_SEED": str(job.seed),
            # Lines come as they are printed, plain and unwrapped.
            "PYTHONUNBUFFERED": "1",
            "TERM": "dumb",
            "COLUMNS": "200",
            # torchrun reads those with PET_. Two trials on one machine would otherwise want the same port.
            "MASTER_PORT": port,
            "PET_MASTER_PORT": port,
            "PET_NPROC_PER_NODE": str(max(1, int(self._resources.gpus))),
        }
        return {**os.environ, **variables}


@contextmanager
def _linked_to(project: Path, work: Path) -> Iterator[None]:
    """Makes `work` look like the project's folder, so that the program finds `train.py`, `./data` and `../data`.

    New files stay in `work`, where no other trial overwrites them.
    """
    work.mkdir(exist_ok=True)
    links = []
    for original, stand_in in ((project, work), (project.parent, work.parent)):
        for entry in original.glob("*"):
            link = stand_in / entry.name
            with suppress(FileExistsError):
                if link != work.parent / _LOG:
                    link.symlink_to(entry)
            links.append(link)
    try:
        yield
    finally:
        for link in filter(Path.is_symlink, links):
            link.unlink()
        with suppress(OSError):  # Only an empty folder is removed.
            work.rmdir()


@contextmanager
def _started(
    arguments: list[str], folder: Path, variables: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """Yields the program's guard and its terminal. To a pipe, most programs would print only every few kilobytes."""
    terminal, programs_end = pty.openpty()
    tty.setraw(programs_end)
    with ExitStack() as stack:
        stack.callback(os.close, terminal)
        try:
            program = subprocess.Popen(
                [sys.executable, "-P", guard.__file__, *arguments],
                stdin=subprocess.PIPE,
                stdout=programs_end,
                stderr=programs_end,
                cwd=folder,
                env=variables,
                start_new_session=True,
            )
        finally:
            os.close(programs_end)
        with program:  # Leaving this closes the guard's input, and waits until all processes have ended.
            yield program, terminal


def _output_of(terminal: int) -> Iterator[bytes]:
    """The last piece is empty."""
    with suppress(OSError):  # That is how Linux says that no process has the terminal any more.
        yield from iter(partial(os.read, terminal, 65536), b"")
    yield b""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
