"""Finds the files that are tables of a dataset's images: those in which one column's values match files on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.detection.readings import AmbiguousLayoutError, Reading
from hpo.datasets.readers.image_lookup import ImageIndex, folder_preferences, image_at
from hpo.datasets.readers.joining import join_tables
from hpo.datasets.readers.listing import Listing, folder_of, suffix_of
from hpo.datasets.readers.names import split_in, words_in
from hpo.datasets.readers.sheets import SeveralSheetsError
from hpo.datasets.readers.table_formats import (
    JSON_SUFFIXES,
    SEPARATORS,
    TABLE_SUFFIXES,
    Table,
    first_rows,
    json_table,
    read_text,
    table_with_header,
    table_without_header,
)
from hpo.datasets.readers.tables import columns_named, header_key
from hpo.datasets.source import Source

_NO_LABELS_WORDS = {"submission", "readme", "license", "licence", "predictions"}
_MOST_TABLES, _SAMPLED_ROWS, _FEWEST_MATCHES_FRACTION = 40, 200, 0.1

Find = Callable[[str], list[str]]
"""Gives the images that a cell may mean."""


@dataclass(frozen=True)
class ImageTable:
    """A table of which one column names images. Rows that name none on disk are left out of it."""

    name: str
    """Its path from the dataset's folder."""
    path_column: str
    columns: dict[str, list[str]]
    """The other columns, by header."""
    images: list[list[str]]
    """The files that each row may mean."""
    is_looked_up: bool
    """Whether the images were found by their names, and not at the paths that the cells give."""
    joined: tuple[str, ...] = ()
    """The other tables whose columns it has too."""

    @property
    def split(self) -> str | None:
        return split_in(self.name.rpartition("/")[2]) or split_in(folder_of(self.name))

    @property
    def has_only_splits(self) -> bool:
        """As `list_eval_partition.txt` has, whose numbers are no classes."""
        words = words_in(Path(self.name).stem)
        says_so = "partition" in words or ("split" in words and not self.split)
        return says_so and len(self.columns) == 1 and not columns_named(list(self.columns), "label", None)


def possible_tables(listing: Listing) -> list[str]:
    """The files that may hold labels, those nearest to the top first. Notes on single images are not among them."""
    stems = {name: Path(name).stem for name in listing.others if suffix_of(name) in TABLE_SUFFIXES}
    of_images = {image.rpartition("/")[2].rpartition(".")[0] for image in listing.images} if stems else set()
    names = [name for name, stem in stems.items() if stem not in of_images and not {*words_in(stem)} & _NO_LABELS_WORDS]
    names = [name for name in names if not Path(name).name.startswith("~$")]  # Excel's lock on an open workbook.
    return sorted(names, key=lambda name: name.count("/"))[:_MOST_TABLES]


def match_table(
    root: Path, name: str, index: ImageIndex | None, given: Source, joined: Sequence[str] = ()
) -> ImageTable | None:
    """Reads a file as a table, and finds the column whose values are images, or else folders of them.

    Returns None if there is no such column. Without an `index`, the values must be paths from the table's folder.
    """
    file, folder, joined = root / name, folder_of(name), given.join or joined
    preferences = folder_preferences(folder, split_in(file.stem) or "train", ())
    find: Find = cache(
        partial(image_at, root, folder) if index is None else partial(index.find, preferences=preferences)
    )
    text, named, of_folders = _text(file, given), given.columns.get("path"), None
    table = _read(file, text, find)
    column = _path_column(table, find, named) if table else None
    if index and (table is None or column is None):
        find = of_folders = index.inside
        table = _read(file, text, find)
        column = _path_column(table, find, named) if table and _labels_folders(table) else None
    if table is None or column is None:
        return None
    table = join_tables(table, [root / each for each in joined], given.sheet)
    found = ((row, find(row[column])) for _, row in table.rows)
    pairs = [(row, [image]) for row, images in found for image in images] if of_folders else list(found)
    rows, images = [row for row, each in pairs if each], [each for _, each in pairs if each]
    columns = {header: [row[other] for row in rows] for other, header in enumerate(table.header) if other != column}
    return ImageTable(name, table.header[column], columns, images, index is not None, tuple(joined)) if rows else None


def _text(file: Path, given: Source) -> str:
    try:
        return read_text(file, given.sheet)
    except SeveralSheetsError as error:
        readings = [Reading(f"The sheet {sheet}", {"sheet": sheet}) for sheet in error.sheets]
        raise AmbiguousLayoutError(f"{file} has several sheets.", readings) from None


def _labels_folders(table: Table) -> bool:
    """Whether several rows share each value of some column, unlike those of a list of the classes."""
    columns = zip(*(row for _, row in table.rows), strict=True)
    return any(2 <= len(set(cells)) <= len(cells) / 2 for cells in columns)


def _read(file: Path, text: str, find: Find) -> Table | None:
    """The separator is the one that sets the most images' names apart, and the header is the row above them."""
    if file.suffix.lower() in JSON_SUFFIXES:
        return json_table(file, text)

    def best_column(rows: list[list[str]]) -> tuple[int, int]:
        """The most images that one column names, and that column."""
        columns = range(max(map(len, rows), default=0))
        named = ({tuple(find(row[column])) for row in rows if column < len(row)} - {()} for column in columns)
        return max(((len(images), column) for column, images in enumerate(named)), default=(0, 0))

    # A line that is not split at all may still end in an image's name, so rows of several cells count first.
    tried = [first_rows(text, separator, _SAMPLED_ROWS) for separator in SEPARATORS]
    rows = max(tried, key=lambda rows: (best_column([row for row in rows if len(row) > 1])[0], best_column(rows)[0]))
    images, column = best_column(rows)
    if not images:
        return None
    first = next(line for line, row in enumerate(rows) if column < len(row) and find(row[column]))

    def could_be_the_header(row: list[str]) -> bool:
        if len(row) <= column or 2 * sum(map(bool, row)) <= sum(map(bool, rows[first])):
            return False
        cell = row[column]  # That of a row whose image is missing looks like an id or a file name.
        return not (suffix_of(cell) in SUFFIXES or cell.isdigit() or sum(map(str.isdigit, cell)) > 1)

    if header := next(filter(could_be_the_header, reversed(rows[:first])), None):
        keys = list(map(header_key, header))
        return table_with_header(file, text, lambda row: len(row) == len(keys) and list(map(header_key, row)) == keys)
    return table_without_header(file, text)


def _path_column(table: Table, find: Find, named: str | None) -> int | None:
    if named:
        return next(iter(columns_named(table.header, "path", named)), None)
    rows = [row for _, row in table.rows[:: 1 + len(table.rows) // _SAMPLED_ROWS]]
    found = [tuple(tuple(find(row[column])) for row in rows) for column in range(len(table.header))]
    matches = [len(set(images) - {()}) for images in found]
    if not rows or max(matches) < max(1, _FEWEST_MATCHES_FRACTION * len(rows)):
        return None
    best = [column for column, count in enumerate(matches) if count >= 0.9 * max(matches)]
    best = [column for column in columns_named(table.header, "path", None) if column in best] or best
    if len({found[column] for column in best}) > 1:
        readings = [Reading(table.header[column], {"columns.path": table.header[column]}) for column in best]
        raise AmbiguousLayoutError(f"Several columns of {table.file} name images.", readings)
    return max(best, key=lambda column: len(rows[0][column]))
