"""The source files behind a user's builder or function, and a digest of what they do."""

import ast
import os
import site
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path, PurePath

from hpo.core.hashing import digest
from hpo.user_code.loading import file_of, local_imports, read_source

CODE = "code"
"""The folder in which a sweep keeps each version of its code, under that version's digest."""


@dataclass(frozen=True)
class SourceCode:
    files: Mapping[str, bytes] = field(default_factory=dict)
    """By their paths from the folder that they are imported from."""
    folders: tuple[Path, ...] = ()
    """Those folders. A module that is imported by a computed name is not in `files`, and is looked for here."""
    main: str | None = None
    """The file that the sweep file names, unless it names a module."""

    @classmethod
    def read(cls, reference: str, sweep_folder: Path) -> "SourceCode":
        """The file or module of `file.py:name` or `package.module:name`, and all that it imports but for libraries."""
        file = path_of(reference, sweep_folder)
        own = list(dict.fromkeys([file.parent, sweep_folder] if file else [sweep_folder]))
        files = {file.name: read_source(file)} if file else {}
        imported = local_imports(file or reference.rpartition(":")[0], *own, *_python_path())
        imported = {relative: path for relative, path in imported.items() if not _is_installed(relative)}
        files = {relative.as_posix(): read_source(path) for relative, path in imported.items()} | files
        used = (path.parents[len(relative.parts) - 1] for relative, path in imported.items())
        return cls(files, tuple(dict.fromkeys([*own, *used])), file.name if file else None)

    @classmethod
    def stored(cls, folder: Path) -> "SourceCode":
        """The copy in `folder`. It has no files if there is no such folder."""
        return cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.py")}, (folder,))

    @cached_property
    def digest(self) -> str:
        """Changes with the code of any file, but not with comments, docstrings, formatting or Python's version."""
        return digest([(name, _digest_of_syntax(self.files[name])) for name in sorted(self.files)])

    def differences(self, other: "SourceCode") -> list[str]:
        """The files whose code is not the same in both."""
        digests = [{name: _digest_of_syntax(source) for name, source in each.files.items()} for each in (self, other)]
        return sorted({name for name, _ in digests[0].items() ^ digests[1].items()})

    def files_to_keep(self) -> dict[str, bytes]:
        """The files by their paths in a sweep's folder."""
        return {f"{CODE}/{self.digest}/{name}": source for name, source in self.files.items()}

    def write_to(self, folder: Path) -> None:
        for name, source in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source)


def path_of(reference: str, sweep_folder: Path) -> Path | None:
    """Where the file of `file.py:name` is. None if the reference names a module."""
    named = file_of(reference)
    return Path(os.path.normpath(sweep_folder / Path(named).expanduser())) if named else None


def top_level_module(file: str | PurePath) -> str:
    return PurePath(file).parts[0].removesuffix(".py")


def _python_path() -> list[Path]:
    """The folders of PYTHONPATH, and the current one if Python imports from it, but none that holds libraries."""
    entries = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), os.curdir]
    importable = {Path(entry).absolute() for entry in sys.path}
    folders = (Path(entry).absolute() for entry in entries if entry)
    return [folder for folder in folders if folder in importable and not any(folder.glob("*.dist-info"))]


def _is_installed(file: Path) -> bool:
    """Whether a library has the same name. A local `datasets.py` does not take its place."""
    name = top_level_module(file)
    found = PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()])
    return name in sys.stdlib_module_names or bool(found and found.origin)


def _digest_of_syntax(source: bytes) -> str:
    try:
        return digest(list(_syntax(ast.parse(source))))
    except (SyntaxError, ValueError, RecursionError):
        return digest(source)


def _syntax(tree: ast.AST) -> Iterator[object]:
    """Each node's type and fields. Empty fields are left out, since newer versions of Python have more of them."""
    waiting: list[object] = [tree]
    while waiting:
        item = waiting.pop()
        if isinstance(item, ast.AST):
            fields = {name: _without_docstrings(value) for name, value in ast.iter_fields(item) if name != "kind"}
            fields = {name: value for name, value in fields.items() if value is not None and value != []}
            yield type(item).__name__, *fields
            waiting += fields.values()
        elif isinstance(item, list):
            yield len(item)
            waiting += item
        else:
            yield repr(item)


def _without_docstrings(value: object) -> object:
    if not isinstance(value, list):
        return value
    return [item for item in value if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))]
