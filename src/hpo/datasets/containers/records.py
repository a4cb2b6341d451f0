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
from hpo.datasets.readers.sheets import as_cell
from hpo.datasets.scans import Values

TABLE = "labels.csv"
_USUAL_BANDS = (1, 3, 4)

Record = tuple[Any, Mapping[str, Any]]
"""An image, and its other cells by header. The image is a path, a file's bytes, a PIL image, an array or a tensor."""


def write_records(records: Iterable[Record], folder: Path) -> str:
    """Returns a digest of all that was written. An image that is given by its path stays where it is."""
    rows, digest = list[dict[str, str]](), hashlib.sha256()
    (folder / "images").mkdir()
    for number, (image, cells) in enumerate(records):
        if isinstance(image, Mapping):  # As Hugging Face stores one.
            image = image.get("bytes") or image.get("path") or b""
        if isinstance(image, str | os.PathLike):
            path = str(Path(image).expanduser().absolute()) if Path(image).expanduser().exists() else str(image)
        else:
            content, suffix = _encoded(image)
            path = f"images/{number:07d}{suffix}"
            (folder / path).write_bytes(content)
            digest.update(content)
        others = {f"original {name}" if name == "path" else name: as_cell(value) for name, value in cells.items()}
        rows.append({"path": path, **others})
    if not rows:
        raise InputError("The data holds no images.")
    with (folder / TABLE).open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    digest.update((folder / TABLE).read_bytes())
    return digest.hexdigest()


def array_records(images: Any, labels: Any, cells: Mapping[str, Any] | None = None) -> Iterator[Record]:
    """`labels` has one for each image, or is a one-hot or multi-hot matrix. Each record also gets the `cells`."""
    if labels is not None and len(images) != len(labels):
        raise InputError(f"There are {len(images):,} images and {len(labels):,} labels. Give one label for each.")
    for image, label in zip(images, [None] * len(images) if labels is None else label_cells(labels), strict=True):
        yield image, {"label": label, **(cells or {})}


def label_cells(labels: Any) -> Sequence[Any]:
    rows = [each.tolist() if hasattr(each, "tolist") else each for each in labels]
    if not all(isinstance(row, list | tuple) for row in rows):
        return rows
    lengths = set(map(len, rows))
    if lengths == {1}:
        return [row[0] for row in rows]
    if len(lengths) > 1 or any(value not in (0, 1) for row in rows for value in row):
        return rows  # Each image's labels themselves.
    given = [np.flatnonzero(row).tolist() for row in rows]
    return [each[0] for each in given] if set(map(len, given)) == {1} else given


def as_values(image: Any) -> Values:
    """An array or a tensor of one image, with its channels first or last or flattened, as (height, width, band)."""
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
    elif values.dtype == np.int64:  # NumPy's default, which says nothing of the depth.
        values = values.astype(np.uint8 if 0 <= values.min() <= values.max() <= 255 else np.int32)
    return np.atleast_3d(values.astype(np.float32) if values.dtype.kind == "f" else values)


def _encoded(image: Any) -> tuple[bytes, str]:
    """The content of a file that loses nothing of the image, and its suffix."""
    content = io.BytesIO()
    if image is None or isinstance(image, bytes):
        try:
            suffix = f".{Image.open(io.BytesIO(image or b'')).format}".lower()
        except (UnidentifiedImageError, Image.DecompressionBombError):
            suffix = ""
        return image or b"", suffix if suffix in SUFFIXES else ".png"  # Reading it goes by the content.
    if not isinstance(image, Image.Image):
        values = as_values(image)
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
