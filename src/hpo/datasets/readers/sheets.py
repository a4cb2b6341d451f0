"""Turns Excel workbooks and Parquet tables into CSV text, so that they are read as any other table is."""

import csv
import io
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from hpo.core.errors import InputError, suggest
from hpo.datasets.allowance import BYTES_OF_A_CELL, Allowance
from hpo.datasets.readers.names import is_only_a_split, split_in

SHEET_SUFFIXES = (".xlsx", ".xlsm", ".parquet")
_COLUMNS_THAT_KEEP_THEIR_PLACE = 100
"""One that has no header is named by its position. Empty columns further right are dropped."""


class SeveralSheetsError(InputError):
    def __init__(self, file: Path, sheets: Sequence[str]) -> None:
        super().__init__(f"{file} has the sheets {', '.join(sheets)}. Name one as data.sheet.")
        self.sheets = sheets


def as_csv(file: Path, sheet: str | None) -> str:
    try:
        rows = _parquet_rows(file) if file.suffix.lower() == ".parquet" else _workbook_rows(file, sheet)
    except InputError:
        raise
    except Exception as error:  # Both libraries raise many types for a damaged file.
        raise InputError(f"{file} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(as_cell, row) for row in rows)
    return text.getvalue()


def as_cell(value: Any) -> str:
    """A value as a person would have typed it. A missing one is empty, and a list is JSON."""
    value = as_plain(value)
    if isinstance(value, list):
        return json.dumps(list(map(as_cell, value)), ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if is_missing(value) else str(value)


def is_missing(value: Any) -> bool:
    """Whether a plain value is None, NaN, NaT or pandas' NA, whose comparisons give NA."""
    return value is None or (value != value) is not False


def as_plain(value: Any) -> Any:
    """An array, a tensor or one of their elements as Python's lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(as_plain, value)) if isinstance(value, list | tuple) else value


def _parquet_rows(file: Path) -> list[Iterable[Any]]:
    from pyarrow import parquet

    Allowance(file).take_parquet()
    table = parquet.read_table(file)
    return [table.column_names, *(row.values() for row in table.to_pylist())]


def _workbook_rows(file: Path, sheet: str | None) -> list[Iterable[Any]]:
    """Those of the named sheet, of the only one with content, or of all if each is named for a split."""
    from openpyxl import load_workbook

    allowance = Allowance(file)
    allowance.take_zip()
    with closing(load_workbook(file, read_only=True, keep_links=False)) as workbook:
        sheets = {each.title: _sheet_rows(each, allowance) for each in workbook.worksheets}
    sheets = {name: rows for name, rows in sheets.items() if rows}
    if sheet is not None:
        if sheet not in sheets:
            raise InputError(f"{file} has no sheet '{sheet}' with any content. {suggest(sheet, sheets)}")
        return list(sheets[sheet])
    if len(sheets) < 2:
        return list(next(iter(sheets.values()), []))
    header = next(iter(sheets.values()))[0]
    are_alike = len({(*rows[0], len(rows[-1])) for rows in sheets.values()}) == 1
    if not (are_alike and all(is_only_a_split(name) and split_in(name) for name in sheets)):
        raise SeveralSheetsError(file, list(sheets))
    body = ([*row, split_in(name)] for name, rows in sheets.items() for row in rows[1:] if row)
    return [[*header, "split"], *body]


def _sheet_rows(sheet: Any, allowance: Allowance) -> list[list[Any]]:
    """A blank row is an empty list. A cell that is merged over several rows gives its value to each that has content.

    openpyxl's public readers create every cell up to the last one that was ever touched, so this uses their parser.
    """
    from openpyxl.worksheet._reader import WorkSheetParser

    book, filled = sheet.parent, dict[int, dict[int, Any]]()
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, True, book.epoch, book._date_formats)
        parser.timedelta_formats = book._timedelta_formats
        for number, cells in parser.parse():
            for cell in cells:
                if cell["data_type"] != "e" and as_cell(cell["value"]).strip():  # An error, such as #N/A, is no value.
                    filled.setdefault(number, {})[cell["column"]] = cell["value"]
    numbers, used = sorted(filled), {column for row in filled.values() for column in row}
    columns = sorted(used.union(range(1, min(max(used, default=0), _COLUMNS_THAT_KEEP_THEIR_PLACE))))
    allowance.take(BYTES_OF_A_CELL * len(numbers) * len(columns), files=max(numbers, default=0))
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        value = filled.get(merged.min_row, {}).get(merged.min_col)
        for number in numbers[bisect_left(numbers, merged.min_row) : bisect_right(numbers, merged.max_row)]:
            filled[number][merged.min_col] = value
    lines = range(1, max(numbers, default=0) + 1)
    return [list(map(filled[number].get, columns)) if number in filled else [] for number in lines]
