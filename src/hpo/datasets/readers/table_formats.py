"""Reads a label file as a header and rows of text: CSV and its kin, lists with spaces, JSON, Excel, Parquet."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

from hpo.core.errors import InputError
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.readers.names import is_only_a_split
from hpo.datasets.readers.sheets import SHEET_SUFFIXES, as_csv

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *SHEET_SUFFIXES, *JSON_SUFFIXES)
_SPACE = " "
SEPARATORS = (",", ";", "\t", "|", _SPACE)
_HEADER_WITHIN_LINES = 50
_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_PATH_AND_MORE = re.compile(rf"([^\"].*?{_SUFFIX})\s+(\S.*)", re.IGNORECASE)
_QUOTED_AND_MORE = re.compile(r'"(.*?)"\s+(\S.*)')
_SWEEP_KEY = re.compile(
    r'^parameters\s*:|"(parameters"\s*:\s*\{|_type"\s*:|method"\s*:\s*"(bayes|grid|random))', re.I | re.M
)

Row = tuple[int, list[str]]
"""The number of a line or of a JSON record, and its cells."""


@dataclass(frozen=True)
class Table:
    """A label file's content. A column with no header is named by its position, as `column 2`."""

    file: Path
    header: list[str]
    rows: list[Row]
    """Each has a cell for every column, and none is blank."""

    def place(self, number: int) -> str:
        return f"{self.file}, record {number}" if self.file.suffix.lower() == ".json" else f"{self.file}:{number}"


def is_table(path: Path) -> bool:
    """Whether a file is a table of images. One that ends in .json or .txt may be a sweep file instead."""
    suffix = path.suffix.lower()
    if suffix not in (".json", ".txt"):
        return suffix in TABLE_SUFFIXES
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        return not _SWEEP_KEY.search(file.read(100_000))
    return False


def column_name(index: int) -> str:
    return f"column {index + 1}"


def read_text(file: Path, sheet: str | None = None) -> str:
    """A workbook or a Parquet file is given as CSV."""
    if file.suffix.lower() in SHEET_SUFFIXES:
        return as_csv(file, sheet)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None


def first_rows(text: str, separator: str, count: int = _HEADER_WITHIN_LINES) -> list[list[str]]:
    """The row that would begin at each of the first lines. An unclosed quote in a title thus cannot hide the header."""
    top = io.StringIO(text[: csv.field_size_limit()]).readlines()[:count]
    if separator == _SPACE:
        return list(_split_at_spaces(top))
    readers = (csv.reader(top[line:], delimiter=separator, skipinitialspace=True) for line in range(len(top)))
    return [[cell.strip() for cell in next(reader)] for reader in readers]


def table_with_header(file: Path, text: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table under the first row that, split by some separator, passes as the header. None if no row does."""
    beginnings = {separator: first_rows(text, separator) for separator in SEPARATORS}
    found = [
        (separator == _SPACE, line, SEPARATORS.index(separator))  # A title such as "Image labels" is no header.
        for separator, rows in beginnings.items()
        for line, row in enumerate(rows)
        if is_header(row)
    ]
    if not found:
        return None
    _, line, separator = min(found)
    (_, header), *rows = _rows(file, text, SEPARATORS[separator], after=line)
    repeated = list(map(str.casefold, header))  # As where two files were joined.
    return _table(file, header, (row for row in rows if list(map(str.casefold, row[1])) != repeated))


def table_without_header(file: Path, text: str) -> Table:
    def divides_the_rows(separator: str) -> bool:
        rows = [row for row in first_rows(text, separator) if any(row)]
        return 2 * sum(len(row) > 1 and not _PATH_AND_MORE.match(row[0]) for row in rows) > len(rows)

    separator = next(filter(divides_the_rows, ("\t", ";", ",", "|")), _SPACE)
    begun = (line for line, row in enumerate(first_rows(text, separator)) if sum(map(bool, row)) > 1)
    rows = list(_rows(file, text, separator, after=0 if separator == _SPACE else next(begun, 0)))
    return _table(file, [""] * max((len(cells) for _, cells in rows), default=0), rows)


def _table(file: Path, header: list[str], rows: Iterable[Row]) -> Table:
    kept = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(f"{file}:{line}: there are more cells than headers. Quote cells that hold the separator.")
        if any(cells):
            kept.append((line, (cells + [""] * len(header))[: len(header)]))
    return Table(file, [name or column_name(index) for index, name in enumerate(header)], kept)


def _rows(file: Path, text: str, separator: str, after: int) -> Iterator[Row]:
    lines, line = islice(io.StringIO(text), after, None), after + 1
    if separator == _SPACE:
        yield from enumerate(_split_at_spaces(list(lines)), start=line)
        return
    # Strict, since a quote that is never closed would otherwise turn the rest of the file into one cell.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}:{line}: {error}. Look for a quote that does not end its cell.") from None


def _split_at_spaces(lines: list[str]) -> Iterator[list[str]]:
    """A file name may hold spaces, and so may a label after it. Numbers or a split after it are columns."""
    if lined_up := _lined_up_cells(lines):
        return iter(lined_up)

    def in_two(line: str) -> list[str]:
        found = _QUOTED_AND_MORE.fullmatch(line) or _PATH_AND_MORE.fullmatch(line)
        is_one_path = line.lower().endswith(tuple(SUFFIXES)) and "/" in line.split()[0]
        return list(found.groups()) if found else [line] if is_one_path else line.split(maxsplit=1)

    rows = [[] if line.startswith("#") else in_two(line.strip()) for line in lines]
    numbers = [row[1].split() for row in rows if len(row) > 1 and re.fullmatch(r"[-\d.\s]+", row[1])]
    has_columns = 2 * len(numbers) > sum(map(bool, rows)) and len(set(map(len, numbers[-_HEADER_WITHIN_LINES:]))) == 1
    if has_columns:
        return ([*row[:1], *" ".join(row[1:]).split()] for row in rows)
    ends = [row[1].rsplit(maxsplit=1) for row in rows if len(row) > 1]
    if 2 * sum(len(end) > 1 and is_only_a_split(end[1]) for end in ends) > len(ends):
        return ([*row[:1], *" ".join(row[1:]).rsplit(maxsplit=1)] for row in rows)
    return iter(rows)


def _lined_up_cells(lines: list[str]) -> list[list[str]] | None:
    """The cells of lines that are padded so that their columns stand under each other. None if they are not."""
    lines = ["" if line.startswith("#") else line.rstrip() for line in lines]
    filled = list(filter(None, lines))
    body = filled[len(filled) // 4 :]  # Without a title.
    if not any("  " in line.strip() for line in body):
        return None
    taken = "".join("x" if any(signs.strip()) else " " for signs in map("".join, zip_longest(*body, fillvalue=" ")))
    fields = [field.span() for field in re.finditer("x+", taken)]
    gaps = []
    for (_, start), (end, last) in pairwise(fields):
        # One space may also part two words of a label. Then some line lacks the second word, or none is padded.
        is_padded = any("  " in line[start - 1 : end + 1] for line in filled)
        if end - start > 1 or (is_padded and all(line[end:last].strip() for line in body)):
            gaps.append((start, end))
    if len(gaps) < 2:
        return None

    def cells(line: str) -> list[str]:
        cuts = [line.ljust(end).rfind(" ", start, end) for start, end in gaps]
        if -1 in cuts:
            return re.split(r" {2,}", line.strip())
        return [line[start:end].strip() for start, end in pairwise([0, *cuts, len(line)])]

    return list(map(cells, lines))


def json_table(file: Path, text: str) -> Table:
    """Nested keys become dotted column names. Where a key has several values, its cell is a JSON list."""
    is_one_document = not re.match(r"\s*[\[{].*[\]}]\s*\n\s*[\[{]", text)
    parts = [(1, text)] if is_one_document else enumerate(text.split("\n"), start=1)
    try:
        numbered = [(line, _parse_json(file, line, part)) for line, part in parts if part.strip()]
        if is_one_document and numbered:
            numbered = list(enumerate(_records(numbered[0][1]), start=1))
        records = [(number, _cells(record)) for number, record in numbered]
    except RecursionError:
        raise InputError(f"{file} nests too deeply to be a table. Give it one flat record for each image.") from None
    header = list(dict.fromkeys(name for _, record in records for name in record))
    return _table(file, header, ((number, [record.get(name, "") for name in header]) for number, record in records))


def _parse_json(file: Path, line: int, text: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda nan_or_infinity: None)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}:{line + error.lineno - 1}: this is not valid JSON: {error.msg}.") from None
    except ValueError:
        raise InputError(f"{file} has a number of thousands of digits. Put it in quotes, or remove it.") from None


def _records(document: Any) -> list[Any]:
    """The records of a list, of COCO's layout, of a mapping with a list of records inside, or of a plain mapping."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    nested = {key: value for key, value in lists.items() if all(isinstance(item, dict | list) for item in value)}
    if {"images", "annotations"} <= nested.keys():
        return _coco_records(nested)
    if nested.keys() & {"train", "training"}:
        return [{"split": key, **_as_mapping(record)} for key, records in nested.items() for record in records]
    if nested:
        return max(nested.values(), key=len)
    if lists and any(
        "/" in str(names[0]) or str(names[0]).lower().endswith(tuple(SUFFIXES)) for names in lists.values()
    ):
        return [{"path": name, "label": label} for label, names in lists.items() for name in names]
    return [
        {"path": key, **(value if isinstance(value, dict) else {"label": value})} for key, value in document.items()
    ]


def _coco_records(parts: dict[str, list[Any]]) -> list[Any]:
    images, annotations, categories = (
        list(map(_as_mapping, parts.get(key, ()))) for key in ("images", "annotations", "categories")
    )
    names, labels = {str(each.get("id")): each.get("name") for each in categories}, defaultdict(list)
    for annotation in annotations:
        category = str(annotation.get("category_id", ""))
        labels[str(annotation.get("image_id"))].append(names.get(category) or category)
    return [{"file_name": image.get("file_name"), "label": labels[str(image.get("id"))]} for image in images]


def _as_mapping(record: Any) -> dict[str, Any]:
    values = record if isinstance(record, list) else [record]
    return record if isinstance(record, dict) else {column_name(index): value for index, value in enumerate(values)}


def _cells(record: Any) -> dict[str, str]:
    values: dict[str, list[str]] = defaultdict(list)

    def add(name: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                add(f"{name}.{key}" if name else key, item)
        elif isinstance(value, list):
            for item in value:
                add(name, item)
        elif value is not None and (text := str(value).strip()) not in values[name]:
            values[name].append(text)

    add("", _as_mapping(record))
    return {name: each[0] if len(each) == 1 else json.dumps(each, ensure_ascii=False) for name, each in values.items()}
