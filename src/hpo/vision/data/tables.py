"""Lists the images in a CSV file of paths and labels.

The header row and the separator are detected. A column's role is one of path, label, split and group.
"""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from hpo.core.errors import InputError
from hpo.vision.data.manifest import SPLIT_NAMES, Manifest, ManifestEntry, clean

_HEADERS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagename", "img"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "groupid", "patient", "patientid", "subject", "subjectid"),
}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50

_NumberedRows = Iterator[tuple[int, list[str]]]
"""CSV rows as (line number, cells)."""


def list_table(file: Path, columns: Mapping[str, str]) -> Manifest:
    """Reads a CSV file of images. `columns` maps a role to its header, for headers that are not recognised."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    header, column_of_role, rows = _find_header(file, text, columns)

    entries: dict[str, tuple[int, ManifestEntry]] = {}
    group_splits: dict[str, str] = {}
    for line, row in rows:
        repeats_header = list(map(_header_key, row)) == list(map(_header_key, header))
        if not any(row) or repeats_header:
            continue
        if any(row[len(header) :]):
            raise InputError(f"{file}:{line}: there are more cells than headers. Quote cells that hold the separator.")
        cells = {role: row[column] if column < len(row) else "" for role, column in column_of_role.items()}
        entry = _entry(f"{file}:{line}", cells)
        first_line, first = entries.setdefault(entry.path, (line, entry))
        if first != entry:
            raise InputError(f"{file}:{line}: line {first_line} says otherwise about {entry.path}. Remove one.")
        if entry.group and group_splits.setdefault(entry.group, entry.split) != entry.split:
            raise InputError(
                f"{file}:{line}: group '{entry.group}' is in both {group_splits[entry.group]} and {entry.split}. "
                "Keep it in one split, or remove the split column."
            )
    if not entries:
        raise InputError(f"{file} has a header but no rows. Add a row for each image.")
    warnings = []
    if "group" in column_of_role and (lone := [line for line, entry in entries.values() if not entry.group]):
        warnings.append(f"{file}:{lone[0]}: {len(lone):,} row(s) have no group, so each may land in any split.")
    return Manifest(file.parent, [entry for _, entry in entries.values()], warnings)


def _entry(place: str, cells: dict[str, str]) -> ManifestEntry:
    for role in ("path", "label"):
        if not cells[role]:
            raise InputError(f"{place}: the {role} is empty. Fill it in, or remove the row.")
        if "\n" in cells[role]:
            raise InputError(f"{place}: the {role} runs over several lines. Look for a stray quote or line break.")
    split = cells.get("split", "train")
    if split.lower() not in SPLIT_NAMES:
        raise InputError(f"{place}: the split is '{split}'. Write train, val or test.")
    path = os.path.normpath(cells["path"].replace("\\", "/"))
    return ManifestEntry(path, clean(cells["label"]), SPLIT_NAMES[split.lower()], clean(cells.get("group", "")) or None)


def _header_key(header: str) -> str:
    """A header without case, spaces or punctuation, so that `File Name` matches `filename`."""
    return re.sub(r"[\W_]+", "", clean(header).casefold())


def _rows(file: Path, text: str, separator: str, after: int) -> _NumberedRows:
    # Strict, since a quote that is never closed would otherwise turn the rest of the file into one cell.
    reader = csv.reader(islice(io.StringIO(text), after, None), delimiter=separator, skipinitialspace=True, strict=True)
    line = after + 1
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}:{line}: {error}. Look for a quote that does not end its cell.") from None


def _matching_columns(row: list[str], role: str, names: tuple[str, ...]) -> list[int]:
    """The indices of the cells that match one of `names`. If any is named exactly `role`, the others are ignored."""
    matches = [column for column, cell in enumerate(row) if _header_key(cell) in names]
    return [column for column in matches if _header_key(row[column]) == role] or matches


def _find_header(file: Path, text: str, columns: Mapping[str, str]) -> tuple[list[str], dict[str, int], _NumberedRows]:
    """Finds the first row that, split by some separator, names a path column and a label column.

    Returns that header, the column index of each role that it names, and the rows below it.
    """
    names = {role: (_header_key(columns[role]),) if role in columns else usual for role, usual in _HEADERS.items()}
    top = io.StringIO(text[: csv.field_size_limit()]).readlines()[:_HEADER_WITHIN_LINES]
    for line in range(1, len(top) + 1):
        for separator in _SEPARATORS:
            # A new reader starts at each line, so that an unclosed quote in a title cannot hide the header.
            reader = csv.reader(top[line - 1 :], delimiter=separator, skipinitialspace=True)
            row = next(reader)
            found = {role: _matching_columns(row, role, names[role]) for role in names}
            if found["path"] and found["label"]:
                for role, matches in found.items():
                    if len(matches) > 1:
                        raise InputError(
                            f"{file}:{line}: both '{row[matches[0]]}' and '{row[matches[1]]}' could be the {role}. "
                            f"Rename one, or choose with data.columns.{role}."
                        )
                    if role in columns and not matches:
                        raise InputError(f"{file}:{line}: there is no column '{columns[role]}' among {row}.")
                chosen = {role: matches[0] for role, matches in found.items() if matches}
                return row, chosen, _rows(file, text, separator, after=line - 1 + reader.line_num)
    raise InputError(
        f"{file} has no header that names a '{columns.get('path', 'path')}' and a "
        f"'{columns.get('label', 'label')}' column. Add one, or name yours in the sweep file: "
        "data: {columns: {path: ..., label: ...}}."
    )
