"""Finds and imports the functions that a sweep file names as `file.py:name` or `package.module:name`."""

import importlib
import linecache
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path, PurePath
from typing import Any

from hpo.core.errors import InputError, suggest
from hpo.core.hashing import digest


def file_of(reference: str) -> PurePath | None:
    """The `nets.py` of `nets.py:build`, or None if the reference names a module."""
    location = reference.rpartition(":")[0]
    return PurePath(location) if location.endswith(".py") else None


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give it relative to this file.") from None


def load_callable(
    reference: str,
    search_path: Iterable[str],
    file: PurePath | None,
    source: bytes | None,
    *,
    module_name: str | None = None,
    builtins: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Imports the callable that `reference` names, or raises an InputError. The arguments are `load_module`'s."""
    location, _, name = reference.rpartition(":")
    module = load_module(location, search_path, file, source, module_name=module_name, builtins=builtins)
    found: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(found):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{location} has no function '{name}'. {suggest(name, defined) if defined else 'Add it.'}")
    return found


def load_module(
    location: str,
    search_path: Iterable[str],
    file: PurePath | None,
    source: bytes | None,
    *,
    module_name: str | None = None,
    builtins: Mapping[str, Any] | None = None,
) -> types.ModuleType:
    """Imports `file.py` or `package.module`, or raises an InputError that says why it cannot.

    Args:
        search_path: Folders in which the code's own imports are looked for.
        file: For a reference to a file, the path that `__file__` and tracebacks are to show. It need not exist.
        source: The content of that file.
        module_name: The name to import the file under. By default it follows from the content, so that one process
            can hold several versions.
        builtins: The file's own `__builtins__`.
    """
    sys.path.extend(folder for folder in search_path if folder not in sys.path)
    try:
        if file is None or source is None:
            return importlib.import_module(location)
        return _import_file(module_name or f"hpo_user_code_{digest(source)}", str(file), source, builtins)
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {location} failed with {type(error).__name__}: {error}{_advice(error)}") from error


def local_imports(start: Path | str, *folders: Path) -> dict[Path, Path]:
    """The modules in `folders` that a file or a module imports, found without running it. hpo is not among them.

    Returns each one's path, by its path relative to the folder that it is imported from.
    """
    finder = _ModuleFinder(list(map(str, folders)), excludes=["hpo"])
    # What is not found here may be installed. If not, the real import says what is wrong.
    with suppress(ImportError, SyntaxError, ValueError):
        if isinstance(start, Path):
            finder.run_script(str(start))
        else:
            finder.import_hook(start)
    files = {name: Path(getattr(module, "__file__", None) or "") for name, module in finder.modules.items()}
    return {
        Path(*name.split("."), file.name) if file.stem == "__init__" else Path(*name.split(".")[:-1], file.name): file
        for name, file in files.items()
        if name != "__main__" and file.suffix == ".py"
    }


class _ModuleFinder(ModuleFinder):
    def import_module(self, partname: str, fqname: str, parent: Any) -> Any:
        try:
            return super().import_module(partname, fqname, parent)
        except AttributeError:  # The standard finder fails so on a package that has no __init__.py.
            package: Any = self.add_module(fqname)
            package.__path__ = [str(Path(folder, partname)) for folder in (parent.__path__ if parent else self.path)]
            return package


def execute(module: types.ModuleType, file_name: str, source: bytes, builtins: Mapping[str, Any] | None) -> None:
    vars(module).update({"__file__": file_name} | ({"__builtins__": builtins} if builtins else {}))
    # A worker may have no such file, and its tracebacks should show the lines all the same.
    linecache.cache[file_name] = (len(source), None, source.decode(errors="replace").splitlines(True), file_name)
    exec(compile(source, file_name, "exec", dont_inherit=True), vars(module))


def _import_file(
    module_name: str, file_name: str, source: bytes, builtins: Mapping[str, Any] | None
) -> types.ModuleType:
    if module_name not in sys.modules:
        module = sys.modules[module_name] = types.ModuleType(module_name)
        try:
            execute(module, file_name, source, builtins)
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]


def _advice(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return ". Install it, or add its folder to PYTHONPATH."
    if isinstance(error, SystemExit):
        return '. Put the part that runs as a script under `if __name__ == "__main__":`.'
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
