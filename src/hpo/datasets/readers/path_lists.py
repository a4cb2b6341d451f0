"""Reads a list of image files, such as `data.leave_out` names."""

import os
import re
from pathlib import Path

import numpy as np

from hpo.core.errors import InputError
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.image_set import Rows
from hpo.datasets.manifest import Manifest, clean, user_path
from hpo.datasets.readers.table_formats import read_text, table_with_header, table_without_header

_PATH_AND_MORE_CELLS = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})\"?[,;\t]", re.IGNORECASE)


def listed_rows(file: Path, manifest: Manifest) -> tuple[Rows, list[str]]:
    """The positions of the manifest's entries that `file` lists, and a warning if it lists other files too.

    It has a path on each line, or is a table with the paths in its column `path`, or else in its first. A relative path
    starts from the images' folder, or from the list's. An archive's member is found wherever the archive was then.
    """
    positions = {_key(path): position for position, path in enumerate(manifest.paths())}
    root = Path(user_path(manifest.root))

    def find(path: str) -> int | None:
        listed = Path(path.replace("\\", "/"))
        meanings = [root / listed, file.parent / listed]
        if root != manifest.root:
            meanings += [root / listed.relative_to(each) for each in listed.parents if each.name == root.name]
        return next((positions[key] for key in map(_key, meanings) if key in positions), None)

    found = {path: find(path) for path in _paths(file)}
    unknown = [path for path, position in found.items() if position is None]
    if unknown and len(unknown) == len(found):
        raise InputError(
            f"None of the paths in {file}, such as {unknown[0]}, is among the images. Give them in full, as "
            f"`hpo audit --csv` does, or from {root} on."
        )
    warnings = [f"{len(unknown):,} path(s) in {file} are not among the images: {path}" for path in unknown[:1]]
    return np.array(sorted(set(found.values()) - {None}), dtype=np.int64), warnings  # type: ignore[type-var]


def _paths(file: Path) -> list[str]:
    text = read_text(file)
    if table := table_with_header(file, text, lambda row: "path" in map(str.casefold, row)):
        column = list(map(str.casefold, table.header)).index("path")
        return [cells[column] for _, cells in table.rows if cells[column]]
    lines = [line.strip().strip('"') for line in text.splitlines() if line.strip()]
    whole = [line for line in lines if line.lower().endswith(tuple(SUFFIXES))]
    has_columns = 2 * len(whole) < len(lines) or any(map(_PATH_AND_MORE_CELLS.search, whole))
    return [cells[0] for _, cells in table_without_header(file, text).rows] if has_columns else whole


def _key(path: str | Path) -> str:
    return clean(os.path.normpath(path))
