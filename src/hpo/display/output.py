"""Plain lines for the terminal. Unlike `tables`, this imports no library."""

import csv
import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

from hpo.core.formatting import printable


def echo(*lines: str, file: IO[str] | None = None) -> None:
    """`print`, for lines that may hold users' names."""
    print(*(printable(line) for line in lines), sep="\n", file=file, flush=True)


def print_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Prints rows as CSV in which a spreadsheet finds no formula. The default `columns` are the first row's keys."""
    if columns:
        print(_csv_line(columns))
    for row in rows:
        if not columns:
            columns = list(row)
            print(_csv_line(columns))
        print(_csv_line(row.get(column) for column in columns))


def _csv_line(values: Iterable[Any]) -> str:
    line = io.StringIO()
    # The writer quotes a cell for a line break only if that character is part of its own line ending.
    csv.writer(line, lineterminator="\r\n").writerow(map(_guarded, values))
    return line.getvalue().removesuffix("\r\n")


def _guarded(value: Any) -> Any:
    """Spreadsheets run a cell that starts with one of these signs, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value, lines=True) if sys.stdout.isatty() else value
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
