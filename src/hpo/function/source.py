"""The code of a user's training function: read once in the driver, and sent to every worker."""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from hpo.config.document import plain_parameters
from hpo.core.errors import InputError, suggest
from hpo.core.hashing import digest
from hpo.user_code.loading import load_callable, load_module
from hpo.user_code.source_code import SourceCode, path_of, top_level_module

_CHECKING = "HPO_CHECKING_IMPORT"
"""Set in the process that tries the import."""


@dataclass(frozen=True)
class Inspection:
    """What importing a function has shown."""

    takes_trial: bool | None = None
    """Whether its argument is an Optuna trial, and not a config. None if its name and its annotation do not tell."""
    is_class: bool = False
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class FunctionSource:
    reference: str
    """As the sweep file gives it: `train.py:train_model` or `package.module:name`."""
    file: Path | None
    code: SourceCode = field(compare=False)

    @classmethod
    def read(cls, reference: str, sweep_folder: Path) -> "FunctionSource":
        return cls(reference, path_of(reference, sweep_folder), SourceCode.read(reference, sweep_folder))

    @property
    def name(self) -> str:
        """The reference without its folders, which stays the same when the files move."""
        return f"{self.file.name}:{self.reference.rpartition(':')[2]}" if self.file else self.reference

    @property
    def modules(self) -> set[str]:
        """The top-level names under which the user's files are imported."""
        names = {top_level_module(file) for file in self.code.files if file != self.code.main}
        return names | ({self._module_name} if self.file else set())

    @cached_property
    def _module_name(self) -> str:
        """The file's own name, as with `import train`, so that its classes can be pickled. That may be taken."""
        assert self.file is not None
        is_taken = self.file.stem in sys.modules
        return f"hpo_user_code_{digest(self.code.files[self.file.name])}" if is_taken else self.file.stem

    def load(self, scratch: Path) -> Callable[..., Any]:
        """Imports the function into this process."""
        return load_callable(self.reference, (), self.file, **self._importable(scratch))

    def check(self) -> Inspection:
        """Raises an InputError unless the function imports, and takes a config or an Optuna trial."""
        inspection: Inspection = self._in_fresh_process(_inspect)
        return inspection

    def search_space(self) -> dict[str, Any]:
        """The dict of distributions that the reference names, as a sweep file's `parameters`."""
        parameters: dict[str, Any] = self._in_fresh_process(_read_space)
        return parameters

    def _importable(self, scratch: Path) -> dict[str, Any]:
        """Sets up the import path, and returns the arguments with which to import the file.

        The user's own files are used where this machine has them unchanged, so that paths relative to `__file__` work.
        Otherwise, as on another node of a cluster, the sources are written into `scratch` and imported from there.
        """
        folders = list(self.code.folders)
        if not all(map(self._is_in_place, self.code.files)):
            folders.insert(0, scratch)
            self.code.write_to(scratch)
        sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])  # First, as Python puts a script's folder.
        return (
            {"source": self.code.files[self.file.name], "module_name": self._module_name}
            if self.file
            else {"source": None}
        )

    def _in_fresh_process(self, question: Callable[["FunctionSource", Path], Any]) -> Any:
        """That keeps the user's libraries, and whatever they do to a GPU, out of the driver, and sees every edit."""
        if _CHECKING in os.environ:  # Each check would otherwise start another.
            raise SystemExit("it calls hpo.run")
        with tempfile.NamedTemporaryFile() as answer:
            command = [sys.executable, "-P", "-c", f"from {__name__} import _answer; _answer()"]
            done = subprocess.run(command, input=pickle.dumps((self, question, answer.name)), capture_output=True)
            written = Path(answer.name).read_bytes()
        if not written:
            last_lines = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-5:])
            raise InputError(
                f"Importing {self.name} ended its process with code {done.returncode}.\n{last_lines}".strip()
            )
        found = pickle.loads(written)
        if isinstance(found, InputError):
            raise found
        return found

    def _is_in_place(self, relative: str) -> bool:
        for folder in self.code.folders:
            with suppress(OSError):
                return (folder / relative).read_bytes() == self.code.files[relative]
        return False


def _answer() -> None:
    """The other side of `FunctionSource._in_fresh_process`."""
    from hpo.engine.compat import ray_init_replaced

    def refuse_to_start_ray(*arguments: Any, **keywords: Any) -> NoReturn:
        raise SystemExit("it starts Ray, which hpo does itself")

    def refuse_to_optimize(*arguments: Any, **keywords: Any) -> NoReturn:
        raise SystemExit("it runs a study of its own")

    os.environ[_CHECKING] = "1"
    source, question, answer = pickle.load(sys.stdin.buffer)
    if any(b"optuna" in text for text in source.code.files.values()):
        import optuna

        optuna.Study.optimize = refuse_to_optimize  # type: ignore[method-assign]
    try:
        with tempfile.TemporaryDirectory() as scratch, ray_init_replaced(refuse_to_start_ray):
            found = question(source, Path(scratch))
    except InputError as error:
        found = error
    Path(answer).write_bytes(pickle.dumps(found))
    os._exit(0)  # Threads that the import started must not keep this process alive.


def _read_space(source: FunctionSource, scratch: Path) -> dict[str, Any]:
    location, _, name = source.reference.rpartition(":")
    defined = vars(load_module(location, (), source.file, **source._importable(scratch)))
    if not isinstance(space := defined.get(name), Mapping):
        dicts = [key for key, value in defined.items() if isinstance(value, Mapping) and not key.startswith("_")]
        advice = suggest(name, dicts) if dicts else "Move the search space there, or run the script with `hpo run`."
        raise InputError(f"{location} has no dict '{name}' at its top level. {advice}")
    return plain_parameters(space, source.name, for_a_function=True)


def _inspect(source: FunctionSource, scratch: Path) -> Inspection:
    from hpo.engine.trainables import has_tune_resources, is_class_trainable

    function, name = source.load(scratch), source.name
    warnings = ["tune.with_resources has no effect here. Set `resources` in the sweep file instead."]
    warnings = warnings if has_tune_resources(function) else []
    if is_class_trainable(function):
        return Inspection(takes_trial=False, is_class=True, warnings=warnings)
    if inspect.isclass(function):
        raise InputError(
            f"{name} is a class, but no tune.Trainable. If its instances are objectives, make one at the top level of "
            "the file, and name that."
        )
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{name} is async. Give a plain function, which may call asyncio.run.")
    try:
        (argument,) = inspect.signature(function).bind({}).arguments
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called with just a config or a trial: {error}. Give its other arguments defaults, or "
            "bind them at the file's top level with tune.with_parameters or functools.partial, and name the result."
        ) from None
    if argument == "trial" or "Trial" in str(inspect.signature(function).parameters[argument].annotation):
        return Inspection(takes_trial=True, warnings=warnings)
    return Inspection(takes_trial=False if argument == "config" else None, warnings=warnings)
