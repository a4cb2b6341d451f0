"""Works out `data.join`: the tables that give a table of images the labels or the splits that it lacks."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.detection.columns import LABEL_WORDS, Columns, has_splits, label_candidates
from hpo.datasets.detection.matching import ImageTable, match_table
from hpo.datasets.readers.image_lookup import ImageIndex
from hpo.datasets.readers.names import words_in
from hpo.datasets.source import Source


def with_joins(
    root: Path,
    table: ImageTable,
    others: Sequence[str],
    index: ImageIndex | None,
    given: Source,
    known: Collection[str],
) -> ImageTable:
    """Joins each of the `others` that shares an id with the table, and adds what that has no column for."""
    if given.join or table.split in ("val", "test") or not (table.columns or table.split is None):
        return table
    lacks_splits = table.split is None and not has_splits(table.columns)
    for name in others:
        lacks_labels = not label_candidates(table.columns, known) or not set(given.label_columns) <= set(table.columns)
        if not (lacks_labels or lacks_splits):
            break
        with suppress(InputError):
            joined = match_table(root, table.name, index, given, [*table.joined, name])
            assert joined is not None
            added = {header: cells for header, cells in joined.columns.items() if cells != table.columns.get(header)}
            if (lacks_splits and has_splits(added)) or (lacks_labels and _has_labels(added, name, known)):
                table = joined
    return table


def _has_labels(columns: Columns, file: str, known: Collection[str]) -> bool:
    """Without headers, a file's name must say so, since its numbers may as well be boxes or sizes."""
    stem = Path(file).stem
    has_headers = not any(header.startswith(stem) for header in columns)
    return bool(label_candidates(columns, known)) and (has_headers or bool(LABEL_WORDS.intersection(words_in(stem))))
