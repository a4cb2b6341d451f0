"""Joins tables of labels or splits to a table of images, by the id that they share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.manifest import spelling_key
from hpo.datasets.readers.names import split_in
from hpo.datasets.readers.table_formats import (
    JSON_SUFFIXES,
    Table,
    json_table,
    read_text,
    table_with_header,
    table_without_header,
)

_SHARED_FRACTION = 0.9


def join_tables(table: Table, files: Sequence[Path], sheet: str | None) -> Table:
    """`table` with the columns of the other `files`. A column that has no header is named for its file.

    A file of ids alone must be named for a split. Such files fill the column `split`, which is `train` for the rest.
    """
    for file in files:
        other = _read(file, table.header, sheet)
        column, other_column = _shared_id(table, other)
        by_id = {spelling_key(row[other_column]): row for _, row in other.rows}
        matches = [by_id.get(spelling_key(row[column])) for _, row in table.rows]
        if len(other.header) == 1:
            table = _with_split(table, [match is not None for match in matches], file)
            continue
        added = [index for index, name in enumerate(other.header) if index != other_column]
        names = [_name_of(other, index, table.header) for index in added]
        cells = ([match[index] if match else "" for index in added] for match in matches)
        rows = [(number, [*row, *more]) for (number, row), more in zip(table.rows, cells, strict=True)]
        table = Table(table.file, [*table.header, *names], rows)
    return table


def _read(file: Path, header: Sequence[str], sheet: str | None) -> Table:
    text, known = read_text(file, sheet), set(map(spelling_key, header))
    if file.suffix.lower() in JSON_SUFFIXES:
        return json_table(file, text)
    table = table_with_header(file, text, lambda row: bool(known.intersection(map(spelling_key, row))))
    return table or table_without_header(file, text)


def _shared_id(table: Table, other: Table) -> tuple[int, int]:
    """The columns of the id in both tables: two of the same header, or else any one and the other table's first."""
    header, other_header = (list(map(spelling_key, each.header)) for each in (table, other))
    pairs = [(column, other_header.index(name)) for column, name in enumerate(header) if name in other_header]
    for column, other_column in (*pairs, *((column, 0) for column in range(len(header)) if other_header)):
        ids = {spelling_key(row[column]) for _, row in table.rows}
        other_ids = {spelling_key(row[other_column]) for _, row in other.rows}
        # A list of one split has only some of the ids, and any other table has nearly all.
        wanted = other_ids if len(other_header) == 1 else ids
        is_unique = len(other_ids) == len(other.rows) > 1
        if is_unique and len(ids & other_ids) >= _SHARED_FRACTION * len(wanted):
            return column, other_column
    raise InputError(
        f"{other.file} shares no id with {table.file}. Give both a column of the same name, with one row for each id "
        "in the first, or remove it from data.join."
    )


def _name_of(other: Table, index: int, taken: Sequence[str]) -> str:
    name = other.header[index]
    if name.startswith("column ") and len(other.header) == 2:
        return other.file.stem
    return f"{other.file.stem} {name}" if name.startswith("column ") or name in taken else name


def _with_split(table: Table, is_listed: list[bool], file: Path) -> Table:
    split = split_in(file.stem) or ("train" if "train" in file.stem.lower() else None)  # As in `train_val_list`.
    if split is None:
        raise InputError(f"{file} lists only ids, and its name does not say of which split. Rename it.")
    if table.header[-1] != "split":
        table = Table(table.file, [*table.header, "split"], [(n, [*row, "train"]) for n, row in table.rows])
    rows = zip(table.rows, is_listed, strict=True)
    return replace(table, rows=[(n, [*row[:-1], split] if listed else row) for (n, row), listed in rows])
