"""The `command` of a sweep file as the sweep's task."""

import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from hpo.command.arguments import environment_used, parameters_passed
from hpo.command.settings import WorkerSettings, search_path
from hpo.config.document import Document
from hpo.config.parameters import ParameterReader
from hpo.config.secrets import redact
from hpo.config.settings import Settings
from hpo.core.hashing import digest
from hpo.core.task import COMMAND, Cluster, JobRunner, ParameterSchema, RunnerFactory, TaskRecord, WorkerResources
from hpo.function.task import OwnCodeTask, listed_texts, read_parameters
from hpo.user_code.loading import file_of
from hpo.user_code.source_code import SourceCode


class CommandTask(OwnCodeTask):
    def __init__(self, document: Document, settings: Settings, warn: Callable[[str], None]) -> None:
        assert settings.command is not None
        command, folder = settings.command, document.folder
        declared, parameters = read_parameters(document, settings, warn)
        with document.blame("command"):
            passed = parameters_passed(command, list(declared))
            _require_program(command, folder)
            if unset := [name for name in environment_used(command) if name not in os.environ]:
                raise ValueError(f"The environment has no {unset[0]}. Set it, or remove it here.")
            program = python_program(command, folder)
            self.code = {"code": SourceCode.read(program, folder)} if program else {}
        for name, entry in settings.parameters.items():
            passed |= ParameterReader(document, [declared[name]], declared).read(name, entry).needs
        if unused := [name for name in declared if name not in passed]:
            message = f"The command does not pass this on. Add ${{args}} to it, or ${{{unused[0]}}}."
            raise document.error(("parameters", unused[0]), message)

        self.parameters = ParameterSchema(declared, choices=dict(listed_texts(parameters)), sets_own_length=True)
        code, name = (
            self.code.get("code"),
            redact(" ".join(word if "${" in word else shlex.quote(word) for word in command)),
        )
        self.record = TaskRecord(COMMAND, name, digest(list(map(redact, command))), code.digest if code else None)
        place = (file_of(program) or Path()).parent if program else Path()
        sources = {str(place / file): source for file, source in code.files.items()} if code else {}
        sources = {} if place.is_absolute() or ".." in place.parts else sources
        variables = {variable: os.environ[variable] for variable in environment_used(command)}
        self.worker_settings = WorkerSettings(
            f"`{name}`", command, folder, sources, document.nested, variables, settings.metric
        )

    def runner_factory(self, cluster: Cluster | None) -> RunnerFactory:
        return partial(_create_runner, self.worker_settings)


def _create_runner(settings: WorkerSettings, resources: WorkerResources) -> JobRunner:
    from hpo.command.runner import CommandRunner

    return CommandRunner(settings, resources)


def python_program(command: Sequence[str], folder: Path) -> str | None:
    """The Python file or module that the command runs, if any, as the reference that `SourceCode.read` takes."""
    for before, word in pairwise(["", *command]):
        if word.endswith(".py") and (folder / word).is_file():
            return f"{word}:main"
        if before == "-m" and (folder / f"{word.replace('.', '/')}.py").is_file():
            return f"{word}:main"
    return None


def _require_program(command: Sequence[str], folder: Path) -> None:
    program, *arguments = command
    if "${" in program:
        return
    if not shutil.which(str(folder / program) if "/" in program else program, path=search_path()):
        if "=" in program:
            raise ValueError(f"No shell runs this. To set a variable, put `env` before {program}.")
        if (folder / program).is_file():
            raise ValueError(f"{program} cannot be run by this name. Put its interpreter, such as `python`, before it.")
        raise ValueError(f"There is no program {program}. Install it, or give its path from this file's folder.")
    script = next(iter(arguments), "")
    if script.endswith(".py") and "${" not in script and "=" not in script and not (folder / script).exists():
        raise ValueError(f"There is no {folder / script}. Give its path from this file's folder.")
