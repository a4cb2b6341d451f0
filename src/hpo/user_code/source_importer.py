"""Imports a builder's modules from a `SourceCode`, whatever is on disk or already imported under their names."""

import builtins
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import PurePath
from types import ModuleType
from typing import Any

from hpo.user_code.loading import execute
from hpo.user_code.source_code import SourceCode, top_level_module

_importers: dict[str, "SourceImporter"] = {}
_lock = threading.RLock()


def importer_of(code: SourceCode) -> "SourceImporter":
    """One for each version of the code, so that its modules are run once in a process."""
    return _importers.setdefault(code.digest, SourceImporter(code))


class SourceImporter:
    """A finder and loader for `sys.meta_path`.

    One process may hold several versions of a `layers.py`: two exported models, or the trials from before and after
    an edit. So each version's modules have their real names in `sys.modules` only while it is `active`.
    """

    def __init__(self, code: SourceCode) -> None:
        self._code = code
        self._top_level = {top_level_module(name) for name in code.files}
        self._modules: dict[str, ModuleType] = {}
        self.builtins = vars(builtins) | {"__import__": self._import}
        """For the code's modules. It serves the imports that they make later, as inside a `forward`."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with _lock:
            if self in sys.meta_path:
                yield
                return
            displaced = self._take_modules()
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._modules = self._take_modules()
                # Where a name was free, the module keeps it, so that its classes can be pickled.
                taken = set(map(_top_level, displaced))
                sys.modules.update(
                    {name: each for name, each in self._modules.items() if _top_level(name) not in taken}
                )
                sys.modules.update(displaced)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        is_package = any(file.startswith(f"{stem}/") for file in self._code.files)
        if not is_package and f"{stem}.py" not in self._code.files:
            return None
        loader: Any = self
        spec = ModuleSpec(name, loader, loader_state=f"{stem}/__init__.py" if is_package else f"{stem}.py")
        if is_package:
            spec.submodule_search_locations = [str(folder / stem) for folder in self._code.folders]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        file = module.__spec__.loader_state
        if file in self._code.files:  # A package need not have an __init__.py.
            # The real path, where there is one, so that the module finds the data files beside it.
            path = next((each / file for each in self._code.folders if (each / file).exists()), PurePath(file))
            execute(module, str(path), self._code.files[file], self.builtins)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and _top_level(name) not in self._top_level:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.active():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _take_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if _top_level(name) in self._top_level}


def _top_level(module: str) -> str:
    return module.partition(".")[0]
