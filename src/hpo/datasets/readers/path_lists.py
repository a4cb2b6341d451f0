"""Reads the files that name single images: the list of `data.leave_out`, and the table of `data.relabel`."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpo.core.errors import InputError
from hpo.datasets.arrays import Rows
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.manifest import Manifest, clean, spelling_key, user_path
from hpo.datasets.readers.table_formats import read_text, table_with_header, table_without_header

_PATH_AND_MORE_CELLS = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})\"?[,;\t]", re.IGNORECASE)


def listed_rows(file: Path, manifest: Manifest) -> tuple[Rows, list[str]]:
    """The positions of the manifest's entries that `file` lists, and a warning if it lists other files too.

    It has a path on each line, or is a table with the paths in its column `path`, or else in its first.
    """
    positions, warnings = _positions(_paths(file), file, manifest)
    return np.array(sorted(set(positions.values())), dtype=np.int64), warnings


def relabelled(manifest: Manifest, file: Path, *, multi_label: bool) -> Manifest:
    """The manifest with the labels that a table gives in its columns `path` and `label`.

    The audit lists an image once for each problem. So of an image's rows, those that keep its label do not count.
    """
    table = table_with_header(file, read_text(file), lambda row: {"path", "label"} <= set(map(str.casefold, row)))
    if table is None:
        raise InputError(f"{file} needs a header with the columns `path` and `label`, as `hpo audit --csv` prints it.")
    path_at, label_at = map(list(map(str.casefold, table.header)).index, ("path", "label"))
    positions, warnings = _positions((cells[path_at] for _, cells in table.rows), file, manifest)
    classes = {label for entry in manifest.entries for label in entry.labels}
    spellings = {spelling_key(label): label for label in sorted(classes)}
    entries, corrected = list(manifest.entries), dict[int, tuple[str, ...]]()
    for line, cells in table.rows:
        if (position := positions.get(cells[path_at])) is None:
            continue
        cell = re.sub(r"^'(?=[-=+@])", "", cells[label_at])  # hpo's own CSV puts that before a formula's signs.
        names = [name for name in map(clean, cell.split("|") if multi_label else [cell]) if name]
        if not (names or multi_label):
            raise InputError(f"{table.place(line)}: the label is empty. Give one, or move the row to data.leave_out.")
        labels = tuple(sorted({each if each in classes else spellings.get(spelling_key(each), each) for each in names}))
        if set(labels) == set(manifest.entries[position].labels):
            continue
        if corrected.setdefault(position, labels) != labels:
            raise InputError(f"{table.place(line)}: an earlier row gives this image another new label. Remove one.")
        entries[position] = replace(entries[position], labels=labels)
    if not corrected:
        raise InputError(f"{file} changes no label. Write each image's right class in the column `label`.")
    warnings.append(f"{file} changes the labels of {len(corrected):,} image(s).")
    if new := sorted({label for labels in corrected.values() for label in labels} - classes):
        warnings.append(f"{file} adds {len(new):,} class(es), such as '{new[0]}'.")
    return replace(manifest, entries=entries, warnings=[*manifest.warnings, *warnings])


def _positions(paths: Iterable[str], file: Path, manifest: Manifest) -> tuple[dict[str, int], list[str]]:
    """The position among the manifest's entries of each of the `paths` in `file`, and a warning about any others.

    A relative path starts from the images' folder, or from the file's. An archive's member is found wherever the
    archive was then.
    """
    positions = {_key(path): position for position, path in enumerate(manifest.paths())}
    root = Path(user_path(manifest.root))

    def find(path: str) -> int | None:
        listed = Path(path.replace("\\", "/"))
        meanings = [root / listed, file.parent / listed]
        if root != manifest.root:
            meanings += [root / listed.relative_to(each) for each in listed.parents if each.name == root.name]
        return next((positions[key] for key in map(_key, meanings) if key in positions), None)

    found = {path: find(path) for path in paths}
    unknown = [path for path, position in found.items() if position is None]
    if unknown and len(unknown) == len(found):
        raise InputError(
            f"None of the paths in {file}, such as {unknown[0]}, is among the images. Give them in full, as "
            f"`hpo audit --csv` does, or from {root} on."
        )
    warnings = [f"{len(unknown):,} path(s) in {file} are not among the images: {path}" for path in unknown[:1]]
    return {path: position for path, position in found.items() if position is not None}, warnings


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
