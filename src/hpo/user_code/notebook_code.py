"""Writes a function that was defined in a notebook as a Python file, with all that it uses.

From there on it is like any user's file: workers import it, its digest is the sweep's fingerprint, and an export
carries a copy.
"""

import ast
import base64
import inspect
import io
import linecache
import symtable
import sys
import textwrap
import types
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from hpo.core.errors import InputError

_LARGEST_ARRAY_BYTES = 50_000_000


def is_from_notebook(value: object) -> bool:
    is_code = inspect.isfunction(value) or inspect.isclass(value)
    has_file = Path(getattr(sys.modules["__main__"], "__file__", "")).is_file()  # At a prompt, it may be `<stdin>`.
    return is_code and value.__module__ == "__main__" and not has_file


def source_of(function: Callable[..., Any]) -> str:
    """A module that defines `function` under its own name. Each name that it uses is defined before it."""
    namespace, statements = vars(sys.modules["__main__"]), dict[str, str]()
    begun: set[str] = set()

    def define(name: str, value: Any, user: str) -> None:
        begun.add(name)
        if not is_from_notebook(value):
            statements[name] = _statement(name, value, user)
            return
        code = _definition(value)
        for used in sorted(set(_global_names(symtable.symtable(code, name, "exec"))) - {value.__name__}):
            if used in namespace and used not in begun and not used.startswith("__"):
                define(used, namespace[used], value.__name__)
        statements[name] = code + f"\n{name} = {value.__name__}" * (name != value.__name__)

    define(function.__name__, function, function.__name__)
    return "\n\n".join(statements.values()) + "\n"


def _definition(value: Any) -> str:
    """The statement that defined a function or a class, from the cells that the notebook has run."""
    if not value.__qualname__.isidentifier():
        raise InputError(f"{value.__qualname__} is not defined at the top level of a cell. Write it there with `def`.")
    if inspect.isfunction(value):
        try:
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(value))))
        except OSError:
            cells = []
    else:
        # A class does not know its cell, but its methods do. One without any is looked for in the latest cells.
        methods = (each.__code__.co_filename for each in vars(value).values() if inspect.isfunction(each))
        cells = [*methods, *(name for name in reversed(linecache.cache) if "ipykernel" in name or "ipython-in" in name)]
    for cell in cells:
        try:
            nodes = ast.parse("".join(linecache.getlines(cell))).body
        except SyntaxError:
            continue
        for node in reversed(nodes):
            if isinstance(node, ast.ClassDef) and node.name == value.__name__:
                return ast.unparse(node)
    raise InputError(
        f"The source of {value.__name__} cannot be found, as when it was typed at a plain Python prompt. "
        "Move it into a file, and import it from there."
    )


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced())
    for inner in scope.get_children():
        yield from _global_names(inner)


def _statement(name: str, value: Any, user: str) -> str:
    """One that gives `name` its value: an import, a literal, or an array."""
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__} as {name}"
    module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if module and own_name and getattr(sys.modules.get(module), own_name, None) is value:
        return f"from {module} import {own_name} as {name}"
    kind = f"{type(value).__module__}.{type(value).__name__}"
    if isinstance(value, PurePath) or kind == "torch.device":
        library, maker = ("pathlib", "Path") if isinstance(value, PurePath) else ("torch", "device")
        return f"import {library}\n{name} = {library}.{maker}({str(value)!r})"
    if kind in ("numpy.ndarray", "torch.Tensor") and value.nbytes <= _LARGEST_ARRAY_BYTES and value.dtype != object:
        import numpy

        numpy.save(content := io.BytesIO(), value.detach().cpu() if kind == "torch.Tensor" else value)
        array = f"numpy.load(io.BytesIO(base64.b64decode({base64.b64encode(content.getvalue())!r})))"
        if kind == "torch.Tensor":
            return f"import base64, io, numpy, torch\n{name} = torch.from_numpy({array})"
        return f"import base64, io, numpy\n{name} = {array}"
    try:
        if ast.literal_eval(text := repr(sorted(value) if isinstance(value, set) else value)) is not Ellipsis:
            return f"{name} = set({text})" if isinstance(value, set) else f"{name} = {text}"
    except (ValueError, SyntaxError, TypeError):
        pass
    raise InputError(
        f"{user} uses the notebook's `{name}`, a {type(value).__name__}, which cannot be written into a file. "
        f"Create it inside {user}, or move both into a .py file and import {user} from there. Imports, functions, "
        f"classes, plain values and arrays of up to {_LARGEST_ARRAY_BYTES // 10**6} MB are taken along."
    )
