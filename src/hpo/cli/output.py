"""Plain lines for the terminal. Unlike `tables`, this imports no library."""

from typing import IO

from hpo.core.formatting import printable


def echo(*lines: str, file: IO[str] | None = None) -> None:
    """`print`, for lines that may hold users' names."""
    print(*(printable(line) for line in lines), sep="\n", file=file, flush=True)
