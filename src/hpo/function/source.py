"""The code of a user's training function: read once in the driver, and sent to every worker."""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hpo.core.errors import InputError
from hpo.user_code.loading import load_callable
from hpo.user_code.source_code import SourceCode, path_of

_CHECKING = "HPO_CHECKING_IMPORT"
"""Set in the process that tries the import."""


@dataclass(frozen=True)
class FunctionSource:
    reference: str
    """As the sweep file gives it: `train.py:train_model` or `package.module:name`."""
    file: Path | None
    code: SourceCode

    @classmethod
    def read(cls, reference: str, sweep_folder: Path) -> "FunctionSource":
        return cls(reference, path_of(reference, sweep_folder), SourceCode.read(reference, sweep_folder))

    @property
    def name(self) -> str:
        """The reference without its folders, which stays the same when the files move."""
        return f"{self.file.name}:{self.reference.rpartition(':')[2]}" if self.file else self.reference

    def load(self, scratch: Path) -> Callable[..., Any]:
        """Imports the function into this process.

        The user's own files are used where this machine has them unchanged, so that paths relative to `__file__` work.
        Otherwise, as on another node of a cluster, the sources are written into `scratch` and imported from there.
        """
        folders = list(self.code.folders)
        if not all(map(self._is_in_place, self.code.files)):
            folders.insert(0, scratch)
            self.code.write_to(scratch)
        sys.path[:0] = map(str, folders)  # First, as Python puts a script's folder.
        source = self.code.files[self.file.name] if self.file else None
        # Under its own name, as `import train` would, so that its classes can be pickled.
        name = self.file.stem if self.file and self.file.stem not in sys.modules else None
        return load_callable(self.reference, (), self.file, source, module_name=name)

    def check(self) -> list[str]:
        """Raises an InputError unless the function imports and takes a config. Returns warnings about it.

        The import is tried in a process of its own, which keeps the user's libraries, and whatever they do to a GPU,
        out of the driver, and lets a later sweep in the same process see edits.
        """
        if _CHECKING in os.environ:  # Each check would otherwise start another.
            raise SystemExit("it calls hpo.run")
        with tempfile.NamedTemporaryFile() as answer:
            command = [sys.executable, "-P", "-c", f"from {__name__} import _check_here; _check_here()"]
            done = subprocess.run(command, input=pickle.dumps((self, answer.name)), capture_output=True)
            written = Path(answer.name).read_bytes()
        if not written:
            last_lines = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-5:])
            raise InputError(
                f"Importing {self.name} ended its process with code {done.returncode}.\n{last_lines}".strip()
            )
        error, warnings = pickle.loads(written)
        if error:
            raise InputError(error)
        return list(warnings)

    def _is_in_place(self, relative: str) -> bool:
        for folder in self.code.folders:
            with suppress(OSError):
                return (folder / relative).read_bytes() == self.code.files[relative]
        return False


def _check_here() -> None:
    """The other side of `FunctionSource.check`."""
    from hpo.engine.compat import has_tune_resources, ray_init_replaced

    def refuse_to_start_ray(*arguments: Any, **keywords: Any) -> NoReturn:
        raise SystemExit("it starts Ray, which hpo does itself")

    os.environ[_CHECKING] = "1"
    source, answer = pickle.load(sys.stdin.buffer)
    error, warnings = None, []
    try:
        with tempfile.TemporaryDirectory() as scratch, ray_init_replaced(refuse_to_start_ray):
            function = source.load(Path(scratch))
        _require_trainable(function, source.name)
        if has_tune_resources(function):
            warnings.append("tune.with_resources has no effect here. Set `resources` in the sweep file instead.")
    except InputError as failure:
        error = str(failure)
    Path(answer).write_bytes(pickle.dumps((error, warnings)))
    os._exit(0)  # Threads that the import started must not keep this process alive.


def _require_trainable(function: Callable[..., Any], name: str) -> None:
    if inspect.isclass(function):
        raise InputError(f"{name} is a class. Give a function that takes `config` and calls tune.report.")
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{name} is async. Give a plain function, which may call asyncio.run.")
    try:
        inspect.signature(function).bind({})
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called with just a config: {error}. Give its other arguments defaults, or bind them "
            "at the top level of the file with tune.with_parameters or functools.partial, and name the result."
        ) from None
