"""Reads the images inside Parquet files, NumPy's `.npz` files and tables of pixels."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hpo.core.errors import InputError
from hpo.datasets.allowance import Allowance
from hpo.datasets.containers.records import Record, array_records, class_name
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.readers.listing import suffix_of
from hpo.datasets.readers.names import split_in, words_in

_FEWEST_PIXELS = 64
_LINES_LOOKED_AT, _LONGEST_LINE = 20, 2_000_000
_NUMBER = re.compile(r"\d+(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_PIXEL_HEADER = re.compile(r"(pixel|px|p|x)?[ _.]?\d+|\d+x\d+", re.IGNORECASE)
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}


def has_images_inside(file: Path) -> bool:
    suffix = file.suffix.lower()
    try:
        if suffix == ".parquet":
            return _image_column(file) is not None
        return suffix == ".npz" or (suffix in (".csv", ".tsv") and _pixel_layout(file) is not None)
    except (OSError, ValueError):  # Reading it as a table is going to say what is wrong.
        return False


def records_in(file: Path, split: str | None, allowance: Allowance) -> Iterator[Record]:
    """`split` is that of the file's images, unless the file itself says otherwise."""
    cells = {"split": split} if split else {}
    if file.suffix.lower() == ".npz":
        return _npz_records(file, cells, allowance)
    records = _parquet_records(file, allowance) if file.suffix.lower() == ".parquet" else _pixel_records(file)
    return ((image, cells | dict(own)) for image, own in records)


def _image_column(file: Path) -> str | None:
    from pyarrow import parquet, types

    def holds_bytes(kind: Any) -> bool:
        kind = kind.value_type if types.is_dictionary(kind) else kind
        inner = (field.type for field in kind) if types.is_struct(kind) else ()
        tests = types.is_binary, types.is_large_binary, types.is_binary_view
        return any(test(kind) for test in tests) or any(map(holds_bytes, inner))

    names = [field.name for field in parquet.read_schema(file) if holds_bytes(field.type)]
    return next((name for name in names if {"image", "img"} & {*words_in(name)}), next(iter(names), None))


def _parquet_records(file: Path, allowance: Allowance) -> Iterator[Record]:
    from pyarrow import parquet

    allowance.take_parquet()
    table, column = parquet.ParquetFile(file), _image_column(file)
    info = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    for batch in table.iter_batches(64):
        for row in batch.to_pylist():
            yield row.pop(column), with_class_names(row, info.get("features", {}))


def with_class_names(row: dict[str, Any], features: dict[str, Any]) -> dict[str, Any]:
    """A row's plain cells, with the numbers of Hugging Face's `ClassLabel`s as names. Its -1 stands for no label."""

    def named(value: Any, feature: Any) -> Any:
        feature = feature[0] if isinstance(feature, list) else feature or {}
        if isinstance(value, list):
            return [named(each, feature.get("feature", feature)) for each in value]
        return class_name(value, feature.get("names"))

    return {
        name: named(value, features.get(name)) for name, value in row.items() if not isinstance(value, dict | bytes)
    }


def _npz_records(file: Path, cells: dict[str, str], allowance: Allowance) -> Iterator[Record]:
    allowance.take_zip()
    by_split: dict[str | None, dict[str, Any]] = defaultdict(dict)
    with np.load(file) as arrays:  # Arrays of objects are pickles, which NumPy refuses.
        for name, array in arrays.items():
            by_split[split_in(name)][name] = array
    classes = next((by_split[None].pop(name) for name in ("classes", "class_names") if name in by_split[None]), None)
    for split, own in by_split.items():
        if own:
            images, labels = _images_and_labels(file, own)
            if classes is not None and labels is not None and labels.dtype.kind in "ui" and labels.size == len(labels):
                labels = class_name(labels.ravel().tolist(), classes)
            yield from array_records(images, labels, {"split": split} if split else cells)


def _images_and_labels(file: Path, arrays: dict[str, Any]) -> tuple[Any, Any]:
    images = max(arrays.values(), key=lambda array: array.size)
    others = {
        name: array for name, array in arrays.items() if array is not images and array.shape[:1] == images.shape[:1]
    }
    named = [array for name, array in others.items() if _LABEL_WORDS & {*words_in(name)}] or list(others.values())
    if images.ndim < 2 or len(named) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"The arrays in {file} do not say which are images and which labels: {shapes}. Save them as `images` and "
            "`labels`, or as `train_images`, `train_labels` and so on."
        )
    return images, next(iter(named), None)


def _pixel_layout(file: Path) -> tuple[str, int, bool] | None:
    """For a table of pixels: its separator, the number of lines above it, and whether it has a header."""
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        lines = list(islice(iter(lambda: text.readline(_LONGEST_LINE), ""), _LINES_LOOKED_AT))
    if any(suffix_of(cell.strip('" \r\n')) in SUFFIXES for line in lines for cell in re.split("[,;\t]", line)):
        return None  # It names image files, and its numbers are labels.
    for number, line in enumerate(lines):
        separator = max(",;\t", key=line.count)
        cells = [cell.strip().strip('"') for cell in line.strip().rstrip(separator).split(separator)]
        if sum(bool(_PIXEL_HEADER.fullmatch(cell)) and not cell.isdigit() for cell in cells) >= _FEWEST_PIXELS:
            return separator, number, True
        in_columns = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= max(_FEWEST_PIXELS, len(cells) - 1)
        if not (in_columns or any(map(_is_a_cell_of_pixels, cells))):
            continue
        if (
            cells[1:4] in (["0", "1", "2"], ["1", "2", "3"])
            and cells[-2].isdigit()
            and int(cells[-2]) >= len(cells) - 4
        ):
            return separator, number, True  # The headers are the pixels' numbers.
        above = [index for index in range(number) if lines[index].count(separator) == line.count(separator)]
        above = [index for index in above if sum(map(bool, lines[index].strip().split(separator))) > len(cells) / 2]
        if above and in_columns:
            return None  # Its header names something else than pixels, such as classes.
        return (separator, above[-1], True) if above else (separator, number, False)
    return None


def _is_a_cell_of_pixels(cell: str) -> bool:
    numbers = cell.split()
    return len(numbers) >= _FEWEST_PIXELS and _side(len(numbers)) > 0 and all(map(_NUMBER.fullmatch, numbers))


def _pixel_records(file: Path) -> Iterator[Record]:
    import pandas

    layout = _pixel_layout(file)
    assert layout is not None
    separator, above, has_header = layout
    options = {"sep": separator, "skiprows": above, "header": 0 if has_header else None, "encoding": "utf-8-sig"}
    top = pandas.read_csv(file, nrows=1, dtype=str, na_filter=False, **options)
    if top.empty:
        raise InputError(f"{file} has the header of a table of pixels, and no rows.")
    first = top.iloc[0]
    in_one_cell = [name for name, cell in first.items() if _is_a_cell_of_pixels(cell)]
    pixels = in_one_cell[:1] or _pixel_columns(
        file, list(first.index if has_header else first.index[first != ""]), has_header
    )
    others = [name for name, cell in first.items() if name not in set(pixels) and (cell or has_header)]
    for chunk in pandas.read_csv(file, chunksize=1000, converters=dict.fromkeys(others, str.strip), **options):
        chunk = chunk.dropna(subset=pixels, how="all")
        rows = chunk[pixels[0]].str.split(expand=True) if in_one_cell else chunk[pixels]
        values = rows.apply(pandas.to_numeric, errors="coerce").to_numpy(float)
        if len(faulty := chunk.index[~np.isfinite(values).all(axis=1)]):
            raise InputError(
                f"{file}: row {faulty[0] + 1} of the data has a pixel that is missing or no number. Mend it."
            )
        headers = [name if has_header else "label" for name in others]
        for image, cells in zip(_squares(values), chunk[others].to_numpy().tolist(), strict=True):
            yield image, dict(zip(headers, cells, strict=True))


def _pixel_columns(file: Path, header: Sequence[Any], has_header: bool) -> list[Any]:
    """Without a header, the label comes first, as in the CSV files of MNIST."""
    pixels = [name for name in header if _PIXEL_HEADER.fullmatch(str(name).strip())] if has_header else header[1:]
    if len(pixels) < _FEWEST_PIXELS or not _side(len(pixels)):
        raise InputError(
            f"{file} seems to be a table of pixels, but {len(pixels):,} pixel columns make no square in grey or in "
            "colour. Name them pixel0, pixel1 and so on or, for another shape, save the images as an .npz file."
        )
    return list(pixels)


def _side(values: int) -> int:
    """That of a grey or colour square with so many values, or 0."""
    return next((side for side in (math.isqrt(values), math.isqrt(values // 3)) if values in (side**2, 3 * side**2)), 0)


def _squares(rows: Any) -> Any:
    if not len(rows):
        return rows
    side = _side(rows.shape[1])
    values = rows.astype(np.int64) if np.array_equal(rows, rows.clip(0, 255).round()) else rows
    # Colours may alternate, or follow each other as planes. In the right order, neighbouring pixels are alike.
    orders = values.reshape(len(rows), side, side, -1), np.moveaxis(values.reshape(len(rows), -1, side, side), 1, -1)
    return min(orders, key=lambda images: sum(np.abs(np.diff(images.astype(float), axis=a)).sum() for a in (1, 2)))
