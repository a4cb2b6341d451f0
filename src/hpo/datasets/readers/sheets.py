"""Turns Excel workbooks and Parquet tables into CSV text, so that they are read as any other table is."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hpo.core.errors import InputError, suggest
from hpo.datasets.readers.names import is_only_a_split, split_in

SHEET_SUFFIXES = (".xlsx", ".xlsm", ".parquet")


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

    table = parquet.read_table(file)
    return [table.column_names, *(row.values() for row in table.to_pylist())]


def _workbook_rows(file: Path, sheet: str | None) -> list[Iterable[Any]]:
    """Those of the named sheet, of the only one with content, or of all if each is named for a split."""
    import pandas

    frames = pandas.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    sheets = {name: frame.to_numpy().tolist() for name, frame in frames.items() if not frame.empty}
    if sheet is not None:
        if sheet not in sheets:
            raise InputError(f"{file} has no sheet '{sheet}' with any content. {suggest(sheet, sheets)}")
        return list(sheets[sheet])
    if len(sheets) < 2:
        return list(next(iter(sheets.values()), []))
    header = next(iter(sheets.values()))[0]
    if not all(is_only_a_split(name) and split_in(name) and rows[0] == header for name, rows in sheets.items()):
        raise SeveralSheetsError(file, list(sheets))
    body = ([*row, split_in(name)] for name, rows in sheets.items() for row in rows[1:] if any(map(as_cell, row)))
    return [[*header, "split"], *body]
