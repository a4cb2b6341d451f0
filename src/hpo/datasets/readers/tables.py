"""Reads images, labels, splits and groups from tables, by the keys of `data`.

A column's role is one of path, label, split and group.
"""

import ast
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.manifest import INIT_ADVICE, SPLIT_NAMES, Manifest, ManifestEntry, clean
from hpo.datasets.readers.image_lookup import ImageIndex, direct_path, folder_preferences, image_at
from hpo.datasets.readers.joining import join_tables
from hpo.datasets.readers.listing import compile_pattern, folder_of, list_files, list_neighbours
from hpo.datasets.readers.names import split_in
from hpo.datasets.readers.table_formats import (
    JSON_SUFFIXES,
    Table,
    column_name,
    json_table,
    read_text,
    table_with_header,
    table_without_header,
)
from hpo.datasets.source import Source

HEADERS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagename", "img"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "groupid", "patient", "patientid", "subject", "subjectid"),
}
"""The `header_key` of the columns that need not be named in `data.columns`."""
GROUP_WORDS = ("patient", "subject", "person", "participant", "case", "study", "lesion", "slide", "video", "scene")
"""What several images may have in common, from the widest kind to the narrowest."""
FOLDER_LABEL = "<folder>"
"""In place of a label column: the name of each image's folder is its class."""
FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "-1", "-1.0", ""), False),
}
"""The cells of a one-hot or multi-hot column, in lower case."""


def list_tables(
    root: Path, tables: Sequence[tuple[Path, str]], source: Source, *, counts_unlisted: bool = True
) -> Manifest:
    """Lists the images of these tables, each given with the split of its rows. Paths start from the folder `root`.

    With `counts_unlisted`, the warnings also count the images beside them that no row names.
    """
    listing = list_files(root, source.images).without(source.exclude) if source.images else None
    reader = _RowReader(root, source, ImageIndex(listing.inside(source.images)) if listing else None)
    for file, split in tables:
        table = read_table(file, source)
        reader.add(join_tables(table, [root / name for name in source.join], source.sheet), split)
    entries = reader.entries()
    if not counts_unlisted:
        return Manifest(root, entries, list(reader.warnings()))
    used = {entry.path for entry in entries}
    listing = listing or list_neighbours(root, used).without(source.exclude)
    return Manifest(root, entries, [*reader.warnings(), *listing.left_out_warnings(used)], listing.left_out(used))


def read_table(file: Path, source: Source) -> Table:
    text, path, labels = read_text(file, source.sheet), source.columns.get("path"), source.label_columns
    if file.suffix.lower() in JSON_SUFFIXES:
        return json_table(file, text)
    own = [path] if source.join else [path, *(labels or [""])]  # The labels may be those of a joined table.
    if all(name and re.fullmatch(rf"column \d+|{FOLDER_LABEL}", name) for name in own):
        return table_without_header(file, text)

    def is_header(row: list[str]) -> bool:
        names = [cell or column_name(index) for index, cell in enumerate(row)]
        has_label = source.join or labels == [FOLDER_LABEL] or columns_named(names, "label", next(iter(labels), None))
        return bool(has_label and columns_named(names, "path", path))

    if table := table_with_header(file, text, is_header):
        return table
    raise InputError(
        f"{file} has no header that names a '{path or 'path'}' and a '{next(iter(labels), 'label')}' column. Add one, "
        f"or name yours in the sweep file: data: {{columns: {{path: ..., label: ...}}}}. {INIT_ADVICE}"
    )


def header_key(header: str) -> str:
    """A header without case, spaces or punctuation, so that `File Name` matches `filename`."""
    return re.sub(r"[\W_]+", "", clean(header).casefold())


def columns_named(header: Sequence[str], role: str, name: str | None) -> list[int]:
    """The columns that `name` means or, without one, those that have one of the role's usual headers."""
    keys = HEADERS[role] if name is None else (header_key(name),)
    matches = [column for column, cell in enumerate(header) if header_key(cell) in keys]
    closest = (header_key(cell) == role if name is None else clean(cell) == clean(name) for cell in header)
    return [column for column, is_closest in enumerate(closest) if is_closest] or matches


def group_id_column(header: Sequence[str]) -> int | None:
    """The column of the widest kind of group that has an id here, such as `lesion_id`."""
    columns = (column for word in GROUP_WORDS for column in columns_named(header, "group", f"{word} id"))
    return next(columns, None)


def labels_in(cell: str, separator: str | None) -> list[str]:
    """The labels in a cell of a multi-label table. It may hold a list as JSON or Python write one."""
    labels = listed_labels(cell)
    if labels is None:
        labels = clean(cell).split(separator) if separator else [cell]
    return [label for label in map(clean, labels) if label]


def listed_labels(cell: str) -> list[str] | None:
    """The items of `["oak", "wet"]`, or of Label Studio's `{"choices": ["oak", "wet"]}`. None for any other cell."""
    if found := re.fullmatch(r'(\[.*\])|\{"choices": *(\[.*\])\}', cell, re.DOTALL):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(map(str, ast.literal_eval(found[1] or found[2])))
    return None


class _RowReader:
    """Collects the entries of one or more tables, and counts the rows that it leaves out."""

    def __init__(self, root: Path, source: Source, index: ImageIndex | None) -> None:
        self._root, self._source, self._index = root, source, index
        self._excluded = [compile_pattern(pattern) for pattern in source.exclude]
        written = {clean(value).casefold(): split for split, values in source.split_values.items() for value in values}
        self._splits = written or SPLIT_NAMES
        self._entries: dict[str, tuple[str, ManifestEntry]] = {}
        """By path, each with the place of its row."""
        self._counts, self._first_places = Counter[str](), dict[str, str]()
        """Of the rows that need a warning, by its text."""
        self._missing = ""
        """The first cell that names no image."""

    def add(self, table: Table, split: str) -> None:
        if not table.rows:
            raise InputError(f"{table.file} has a header but no rows. Add a row for each image.")
        column_of, label_columns = self._columns(table)
        if split != "train":
            column_of.pop("split", None)
        labels_of = partial(self._labels, table.header, label_columns)
        folder, named_split = folder_of(os.path.relpath(table.file, self._root)), split_in(table.file.stem)
        for number, row in table.rows:
            place, cells = table.place(number), {role: row[column] for role, column in column_of.items()}
            if not cells["path"]:
                raise InputError(f"{place}: the path is empty. Fill it in, or remove the row.")
            _require_one_line(place, "path", cells["path"])
            if (own_split := self._split(place, cells["split"]) if "split" in cells else split) is None:
                continue
            labels = labels_of(place, row)
            # `val.csv` on its own is all for training, but its images are still those in `val/`.
            folders_split = own_split if "split" in cells else named_split or split
            paths = self._images(place, cells["path"], folder, folders_split, labels)
            if len(paths) > 1:  # The row labels a folder, whose images belong together.
                cells.setdefault("group", cells["path"])
            for path in paths:
                labels = labels if label_columns else [clean(folder_of(path).rpartition("/")[2])]
                if "group" in cells and not cells["group"]:
                    self._count(place, "have no group, so each may land in any split")
                group = clean(cells.get("group", "")) or None
                self._keep(place, ManifestEntry(path, tuple(sorted(set(filter(None, labels)))), own_split, group))

    def entries(self) -> list[ManifestEntry]:
        """In a multi-label set an image may have no label, but a split in which none has one is unlabelled."""
        labelled = {entry.split for _, entry in self._entries.values() if entry.labels}
        for place, entry in self._entries.values():
            if entry.split not in labelled:
                self._count(place, "have no label, and are left out")
        if not labelled:
            advice = "Paths start from the table's own folder, unless data.images says where to look for them."
            raise InputError(
                f"No row gives a labelled image. {' '.join(self.warnings())} {advice * bool(self._missing)}"
            )
        return [entry for _, entry in self._entries.values() if entry.split in labelled]

    def warnings(self) -> Iterator[str]:
        return (f"{self._first_places[text]}: {rows:,} row(s) {text}." for text, rows in self._counts.items())

    def _count(self, place: str, text: str) -> None:
        self._counts[text] += 1
        self._first_places.setdefault(text, place)

    def _columns(self, table: Table) -> tuple[dict[str, int], list[int]]:
        """The column of each role but the label, and the label columns."""
        header, source = table.header, self._source

        def find(role: str, name: str | None) -> int | None:
            matches = columns_named(header, role, name)
            if len(matches) > 1:
                raise InputError(
                    f"{table.file}: both '{header[matches[0]]}' and '{header[matches[1]]}' could be the {role}. "
                    f"Rename one, or choose with data.columns.{role}."
                )
            if not matches and (name or role in ("path", "label")):
                raise InputError(f"{table.file}: there is no column '{name or role}' among {header}. {INIT_ADVICE}")
            return next(iter(matches), None)

        names: Sequence[str | None] = (
            [] if source.label_columns == [FOLDER_LABEL] else [*source.label_columns] or [None]
        )
        labels = [column for name in names if (column := find("label", name)) is not None]
        roles = (role for role in ("path", "split", "group") if source.columns.get(role) != "")
        found = {role: find(role, source.columns.get(role)) for role in roles}
        if "group" in found and found["group"] is None and source.duplicates == "group":
            found["group"] = group_id_column(header)
        return {role: column for role, column in found.items() if column is not None and column not in labels}, labels

    def _split(self, place: str, cell: str) -> str | None:
        if split := self._splits.get(clean(cell).casefold()):
            return split
        if not self._source.split_values:
            raise InputError(
                f"{place}: the split is '{cell}'. Write train, val or test, or say what it means in data.split_values."
            )
        self._count(place, f"have the split '{cell}', which data.split_values lacks, and are left out")
        return None

    def _labels(self, header: list[str], columns: list[int], place: str, row: list[str]) -> list[str]:
        if len(columns) == 1:
            _require_one_line(place, "label", cell := row[columns[0]])
            if self._source.multi_label:
                return labels_in(cell, self._source.label_separator)
            return [clean(cell)]
        for column in (column for column in columns if row[column].lower() not in FLAGS):
            raise InputError(f"{place}: '{header[column]}' is '{row[column]}'. A label's own column holds 1 or 0.")
        return [clean(header[column]) for column in columns if FLAGS[row[column].lower()]]

    def _images(self, place: str, cell: str, folder: str, split: str, labels: list[str]) -> list[str]:
        """The path of a row's image, or those in the folder that it names. `folder` is the table's own."""
        if self._index is not None:
            found = self._index.find(cell, folder_preferences(folder, split, labels))
            if not found and (inside := self._index.inside(cell)):
                return inside
        elif any(pattern.fullmatch(direct_path(folder, cell)) for pattern in self._excluded):
            return []
        else:
            found = image_at(self._root, folder, cell)
        if len(found) > 1:
            raise InputError(
                f"{place}: '{cell}' could be {found[0]} or {found[1]}. Name only the right folder in data.images, or "
                "leave the other files out with data.exclude."
            )
        if not found:
            self._missing = self._missing or cell
            where = ", ".join(str(self._root / each) for each in self._source.images or [folder])
            self._count(place, f"name no image in {where}, such as '{self._missing}', and are left out")
        return found

    def _keep(self, place: str, entry: ManifestEntry) -> None:
        several = "If an image may have several labels, set data.multi_label to true."
        if not self._source.multi_label and len(entry.labels) != 1:
            if entry.labels:
                raise InputError(f"{place}: this row has the labels {' and '.join(entry.labels)}. {several}")
            if not self._source.skip_unlabelled:
                raise InputError(f"{place}: the label is empty. Fill it in, or set data.skip_unlabelled to true.")
            self._count(place, "have no label, and are left out")
            return
        first_place, first = self._entries.get(entry.path, (place, entry))
        if self._source.multi_label:  # Each label may have a row of its own.
            first = replace(first, labels=tuple(sorted({*first.labels, *entry.labels})))
            entry = replace(entry, labels=first.labels)
        if first != entry:
            advice = several if first.labels != entry.labels else ""
            raise InputError(f"{place}: {first_place} says otherwise about {entry.path}. Remove one. {advice}".strip())
        self._entries[entry.path] = first_place, entry


def _require_one_line(place: str, role: str, cell: str) -> None:
    if "\n" in cell:
        raise InputError(f"{place}: the {role} runs over several lines. Look for a stray quote or line break.")
