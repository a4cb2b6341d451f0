"""The variables that a user's function can reach: its globals, its closure, its bound arguments, and theirs.

A trial may change them, as with `history.append(score)`. This module notices that, and can save and restore them.
"""

import dis
import importlib
import io
import json
import pickle
import time
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MISSING = object()
_FRACTION_OF_TIME = 0.05
"""A large variable, such as the data, is looked at so seldom that this takes at most this share of the time."""
_MOST_SAVED_BYTES = 200_000_000
_nameless: dict[str, object] = {}
"""Objects that pickle cannot find by their names, such as lambdas, by a key that is the same in every run."""


@dataclass
class _Variable:
    get: Callable[[], Any]
    set: Callable[[Any], None] | None
    initial: Any
    checksum: int | None = None
    """None if the value cannot be pickled."""
    identity: int = 0
    due_at: float = 0.0


class CapturedState:
    def __init__(self, roots: Mapping[str, Any], modules: Collection[str], shared: object = None) -> None:
        """Finds the variables, and notes their values.

        Args:
            roots: The functions or other objects to start from, by the names that messages give them.
            modules: The top-level names of the user's own modules. No library's globals are looked at.
            shared: An object that is kept by other means, and so is neither watched nor copied.
        """
        self._modules, self._shared = modules, shared
        self._variables: dict[str, _Variable] = {}
        self._large: dict[int, str] = {}
        """The keys of arrays that are taken to be constant data, and are never read, by their ids."""
        self._seen: set[object] = set()
        self._unvisited: deque[Any] | None = deque()
        self.changed: set[str] = set()
        """The names of the variables that have changed at any time."""
        for name, root in roots.items():
            self._add_object(name, root)
        while self._unvisited:
            self._visit(self._unvisited.popleft())
        self._unvisited = None

    @property
    def unreadable(self) -> set[str]:
        """The variables that cannot be pickled, so that only an assignment to them is noticed."""
        return {name for name, variable in self._variables.items() if variable.checksum is None}

    def update(self, *, thorough: bool = False) -> bool:
        """Whether any variable has changed since the last call. `thorough` looks at the large ones too."""
        now = time.perf_counter()
        found = {
            name for name, each in self._variables.items() if (thorough or now >= each.due_at) and self._look(each)
        }
        self.changed |= found
        return bool(found)

    def save(self) -> bytes:
        """The changed variables in one pickle, so that what they share stays shared."""
        names = sorted(self.changed)
        values = {name: self._variables[name].get() for name in self.changed - self.unreadable}
        rebound = {name for name, value in values.items() if value is not self._variables[name].initial}
        content = self.dumps({name: value for name, value in values.items() if value is not _MISSING})
        return pickle.dumps((names, rebound, content if content and len(content) <= _MOST_SAVED_BYTES else None))

    def restore(self, saved: bytes) -> list[str]:
        """Takes what `save` returned in an earlier run. Returns the names of the variables that it could not set."""
        names, rebound, content = pickle.loads(saved)
        values = {}
        with suppress(Exception):  # Unpickling runs the user's classes.
            values = pickle.loads(content)
        lost = []
        for name in names:
            variable = self._variables.get(name)
            if variable is None or name not in values:
                lost.append(name)
            elif name in rebound or not _refill(variable.get(), values[name]):
                lost += [name] if variable.set is None else []
                if variable.set is not None:
                    variable.set(values[name])
        self.update(thorough=True)
        return lost

    def plain_checksums(self) -> dict[str, int]:
        """Those of the variables that hold numbers, texts, arrays and options. They compare between two runs."""
        checksums = {}
        for name, variable in self._variables.items():
            with suppress(Exception):
                checksums[name] = zlib.crc32(json.dumps(variable.get(), default=_as_plain).encode())
        return checksums

    def dumps(self, value: Any) -> bytes | None:
        """A pickle that the same script can load in a later run, or None if there can be none."""
        file = io.BytesIO()
        return file.getvalue() if self._pickle(value, file) else None

    def _pickle(self, value: Any, file: Any) -> bool:
        try:
            _Pickler(file, self._reduce).dump(value)
        except Exception:
            return False
        return True

    def _reduce(self, value: Any) -> Any:
        is_code = isinstance(value, FunctionType | type | ModuleType)
        if is_code and self._unvisited is not None and id(value) not in self._seen:
            self._seen.add(id(value))
            self._unvisited.append(value)
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if value is self._shared:
            key = "shared"
        elif _is_large(value):
            if self._unvisited is not None:
                self._large.setdefault(id(value), f"large {len(self._large)}")
            key = self._large[id(value)]  # One that a trial has made is refused.
        elif is_code and "<" in value.__qualname__:
            line = value.__code__.co_firstlineno if isinstance(value, FunctionType) else 0
            key = f"{value.__module__}.{value.__qualname__}:{line}"
        else:
            return NotImplemented
        _nameless[key] = value
        return _find_nameless, (key,)

    def _look(self, variable: _Variable) -> bool:
        """Takes the variable's checksum, and returns whether it has changed."""
        began, value, file = time.perf_counter(), variable.get(), _Checksum()
        checksum = file.value if self._pickle(value, file) else None
        has_changed = checksum != variable.checksum or (checksum is None and id(value) != variable.identity)
        seconds = time.perf_counter() - began
        variable.checksum, variable.identity = checksum, id(value)
        variable.due_at = began + seconds / _FRACTION_OF_TIME if seconds > 0.005 else 0
        return has_changed

    def _add(self, name: str, place: object, get: Callable[[], Any], set: Callable[[Any], None] | None) -> None:
        if (place, name) not in self._seen:
            self._seen.add((place, name))
            while name in self._variables:
                name += "'"
            self._variables[name] = _Variable(get, set, get())
            self._look(self._variables[name])

    def _add_object(self, name: str, value: Any) -> None:
        """Adds an object that no variable holds, and that can therefore change only in place."""
        if isinstance(value, partial):
            positional = {f"argument {index}": bound for index, bound in enumerate(value.args, 1)}
            for key, bound in {name: value.func, **positional, **value.keywords}.items():
                self._add_object(key, bound)
        elif isinstance(value, MethodType):
            self._add_object("self", value.__self__)
        else:
            self._add(name, id(value), lambda: value, None)

    def _add_globals(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        for name in names:
            self._add(name, id(namespace), partial(namespace.get, name, _MISSING), partial(namespace.__setitem__, name))

    def _visit(self, code: FunctionType | type | ModuleType) -> None:
        module = code.__name__ if isinstance(code, ModuleType) else code.__module__
        is_own = str(module).partition(".")[0] in self._modules
        if isinstance(code, FunctionType):
            for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
                if is_own:
                    self._add(name, id(cell), partial(_content_of, cell), partial(setattr, cell, "cell_contents"))
                elif callable(_content_of(cell)):  # A library's decorator holds the user's function so.
                    self._pickle(_content_of(cell), _Checksum())
        if not is_own:
            return
        if isinstance(code, FunctionType):
            self._add_globals(code.__globals__, list(_global_names(code.__code__)))
            for default in (*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()):
                self._add_object(f"a default of {code.__name__}", default)
        elif isinstance(code, ModuleType):
            self._add_globals(vars(code), [name for name in vars(code) if not name.startswith("__")])
        else:
            self._pickle(code.__bases__, _Checksum())
            for name, member in list(vars(code).items()):
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(function, FunctionType):
                    self._reduce(function)
                elif not name.startswith("_"):
                    self._add(
                        f"{code.__name__}.{name}", id(code), partial(getattr, code, name), partial(setattr, code, name)
                    )


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, reduce: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=5)
        self._reduce = reduce

    def reducer_override(self, value: Any) -> Any:
        return self._reduce(value)


class _Checksum:
    """A file that keeps only the checksum of what is written."""

    value = 0

    def write(self, content: Any) -> None:
        self.value = zlib.crc32(content.raw() if isinstance(content, pickle.PickleBuffer) else content, self.value)


def _find_nameless(key: str) -> object:
    return _nameless[key]


def _is_large(value: Any) -> bool:
    kind = type(value).__module__.partition(".")[0], type(value).__name__
    is_array = kind in (("numpy", "ndarray"), ("torch", "Tensor"))
    return kind == ("numpy", "memmap") or (is_array and value.nbytes > _MOST_SAVED_BYTES)


def _content_of(cell: Any) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from _global_names(inner)


def _refill(current: Any, saved: Any) -> bool:
    """Gives an object the content of another, for those who hold it under other names. False if that cannot be done."""
    if type(current) is not type(saved):
        return False
    if isinstance(current, list | deque):
        current.clear()
        current.extend(saved)
    elif isinstance(current, dict | set):
        current.clear()
        current.update(saved)
    elif getattr(saved, "__dict__", None) and not hasattr(saved, "shape") and not hasattr(saved, "getstate"):
        vars(current).update(vars(saved))
    else:
        return False
    return True


def _as_plain(value: Any) -> Any:
    if isinstance(value, Namespace):
        return vars(value)
    if _is_large(value) or type(value).__module__.partition(".")[0] not in ("numpy", "pandas", "torch"):
        raise TypeError
    array = value.__array__()
    return array.tolist() if array.dtype.hasobject else zlib.crc32(array.tobytes())
