"""Writes images that come one by one, each with its label, as a folder of files and a table."""

import csv
import hashlib
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from hpo.core.errors import InputError
from hpo.datasets.decoding import SUFFIXES, from_array
from hpo.datasets.readers.sheets import as_cell, as_plain, is_missing
from hpo.datasets.readers.tables import columns_named
from hpo.datasets.scans import Values

TABLE = "labels.csv"
_USUAL_BANDS = (1, 3, 4)

Record = tuple[Any, Mapping[str, Any]]
"""An image, and its other cells by header. The image is a path, a file's bytes, a PIL image, an array or a tensor."""


def write_records(records: Iterable[Record], folder: Path) -> str:
    """Returns a digest of all that was written. An image that is given by its path stays where it is."""
    rows, files = list[dict[str, Any]](), _ImageFiles(folder)
    for number, (image, cells) in enumerate(records):
        if isinstance(image, Mapping):  # As Hugging Face stores one.
            image = image.get("bytes") or image.get("path") or b""
        row = {"path": ""} | {f"original {name}" if name == "path" else name: as_plain(cells[name]) for name in cells}
        rows.append(row)
        if isinstance(image, str | os.PathLike):
            row["path"] = str(Path(image).expanduser().absolute()) if Path(image).expanduser().exists() else str(image)
        else:
            files.write(number, image)
    if not rows:
        raise InputError("The data holds no images.")
    files.settle_depth()
    for number, path in files.paths.items():
        rows[number]["path"] = path
    _write_table(rows, folder / TABLE)
    digest = hashlib.sha256()
    for path in (*files.paths.values(), TABLE):
        digest.update((folder / path).read_bytes())
    return digest.hexdigest()


class _ImageFiles:
    """Writes the images of a set. NumPy's default, int64, says nothing of their depth, so the whole set decides."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._narrowed, self._is_deep = folder, list[int](), False
        self.paths: dict[int, str] = {}
        (folder / "images").mkdir()

    def write(self, number: int, image: Any) -> None:
        if not (image is None or isinstance(image, bytes | Image.Image)):
            given, image = image, as_values(image)
            if image.dtype != np.uint8:
                self._is_deep = True
            elif as_values(given, is_deep=True).dtype != np.uint8:
                self._narrowed.append(number)
        self._store(number, image)

    def settle_depth(self) -> None:
        """Among deeper arrays, one that has no value above 255 is a dark scan, and not an 8-bit picture."""
        from imagecodecs import imread

        for number in self._narrowed if self._is_deep else ():
            file = self._folder / self.paths[number]
            values = np.atleast_3d(imread(file)).astype(np.int32)
            file.unlink()
            self._store(number, values)

    def _store(self, number: int, image: Values | Image.Image | bytes | None) -> None:
        content, suffix = _encoded(image)
        self.paths[number] = f"images/{number:07d}{suffix}"
        (self._folder / self.paths[number]).write_bytes(content)


def _write_table(rows: list[dict[str, Any]], table: Path) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    columns = [[row.get(name) for row in rows] for name in header]
    for column in columns_named(list(map(str, header)), "label", None):
        columns[column] = _hot_labels(columns[column]) or columns[column]
    with table.open("w", encoding="utf-8", errors="replace", newline="") as file:
        cells = (map(as_cell, row) for row in zip(*columns, strict=True))
        csv.writer(file, lineterminator="\n").writerows([header, *cells])


def frame_rows(frame: Any) -> list[dict[str, Any]]:
    """The rows of a DataFrame, with None for whatever is missing."""
    return list(frame.rename(columns=str).astype(object).where(frame.notna().to_numpy(), None).to_dict("records"))


def array_records(images: Any, labels: Any, cells: Mapping[str, Any] | None = None) -> Iterator[Record]:
    """`labels` has one for each image, or is a one-hot or multi-hot matrix, or a DataFrame with a table's columns.

    Each record also gets the `cells`.
    """
    if labels is not None and len(images) != len(labels):
        raise InputError(f"There are {len(images):,} images and {len(labels):,} labels. Give one label for each.")
    if hasattr(labels, "itertuples"):
        rows = frame_rows(labels)
    else:
        rows = [{"label": label} for label in ([None] * len(images) if labels is None else label_cells(labels))]
    for image, row in zip(images, rows, strict=True):
        yield image, {**row, **(cells or {})}


def label_cells(labels: Any) -> Sequence[Any]:
    rows = list(map(as_plain, labels))
    if all(isinstance(row, list) and len(row) == 1 for row in rows):
        return [row[0] for row in rows]
    return _hot_labels(rows) or rows


def _hot_labels(rows: Sequence[Any]) -> list[Any] | None:
    """The labels that a one-hot or multi-hot matrix gives. None if the rows are the images' labels themselves."""
    if not all(isinstance(row, list) and len(row) == len(rows[0]) > 1 for row in rows):
        return None
    if not all(isinstance(value, int | float) or is_missing(value) for row in rows for value in row):
        return None
    for number, row in enumerate(rows):
        if any(is_missing(value) or value < 0 or value % 1 for value in row):
            raise InputError(
                f"The labels of image {number} are {row}. A matrix of labels holds 1 where an image has a "
                "class, and otherwise 0. Fill it in so, or give each image's class."
            )
    if any(value > 1 for row in rows for value in row):
        return None
    given = [np.flatnonzero(row).tolist() for row in rows]
    return [each[0] for each in given] if set(map(len, given)) == {1} else given


def class_name(label: Any, names: Any) -> Any:
    """The name of a class's number, or of each in a list. A negative number stands for no label."""
    if isinstance(label, list):
        return [class_name(each, names) for each in label]
    if names is None or not len(names) or not isinstance(label, int):
        return label
    try:
        return names[label] if label >= 0 else None
    except LookupError:
        raise InputError(
            f"An image has the label {label}, but only the classes 0 to {len(names) - 1} have names. Name every "
            "class, and give -1 to an image that has no label."
        ) from None


def as_values(image: Any, *, is_deep: bool = False) -> Values:
    """An array or a tensor of one image, with its channels first or last or flattened, as (height, width, band).

    int64 values that fit are taken as 8 bits, unless `is_deep` says that the image's set has more.
    """
    values = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    if values.ndim == 1 and math.isqrt(len(values)) ** 2 == len(values):
        values = values.reshape(math.isqrt(len(values)), -1)
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        found = f"has the shape {values.shape}" if values.dtype.kind in "buif" else f"is a {type(image).__name__}"
        raise InputError(
            f"An image {found}. Give a path, a file's bytes, a PIL image, or numbers in the shape (height, width), "
            "(height, width, channels) or (channels, height, width)."
        )
    if values.ndim == 3 and values.shape[2] not in _USUAL_BANDS and values.shape[0] < values.shape[2]:
        values = np.moveaxis(values, 0, -1)
    if values.dtype.kind == "b":
        values = values * np.uint8(255)
    elif values.dtype == np.int64:
        values = values.astype(np.uint8 if not is_deep and 0 <= values.min() <= values.max() <= 255 else np.int32)
    return np.atleast_3d(values.astype(np.float32) if values.dtype.kind == "f" else values)


def _encoded(image: Values | Image.Image | bytes | None) -> tuple[bytes, str]:
    """The content of a file that loses nothing of the image, and its suffix."""
    content = io.BytesIO()
    if image is None or isinstance(image, bytes):
        try:
            suffix = f".{Image.open(io.BytesIO(image or b'')).format}".lower()
        except (UnidentifiedImageError, Image.DecompressionBombError):
            suffix = ""
        return image or b"", suffix if suffix in SUFFIXES else ".png"  # Reading it goes by the content.
    if not isinstance(image, Image.Image):
        values = image
        if values.dtype != np.uint8 or values.shape[2] not in (1, 3):
            import tifffile

            kind = "rgb" if values.shape[2] in (3, 4) else "minisblack"
            values, layout = (values[..., 0], None) if values.shape[2] == 1 else (values, "contig")
            tifffile.imwrite(content, values, photometric=kind, planarconfig=layout, metadata=None)
            return content.getvalue(), ".tif"
        image = from_array(np.ascontiguousarray(values))
    if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        image.save(content, "PNG", compress_level=1, exif=image.info.get("exif", b""))
        return content.getvalue(), ".png"
    image.save(content, "TIFF")
    return content.getvalue(), ".tif"
