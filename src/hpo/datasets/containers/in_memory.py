"""Reads the data that a Python program holds. Its libraries are told by their attributes, and are not imported."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.containers.packed_files import with_class_names
from hpo.datasets.containers.records import Record, array_records, label_cells
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.detection.detection import find_layout
from hpo.datasets.readers.listing import suffix_of
from hpo.datasets.readers.names import is_only_a_split, split_in
from hpo.datasets.readers.tables import columns_named

KINDS = (
    "the path of a folder, a table or an archive, a DataFrame of paths and labels, a pair (images, labels) of arrays, "
    "tensors or lists, a torch Dataset, a Hugging Face dataset, or a dict of those with the keys train, val and test"
)


def is_by_split(data: Any) -> bool:
    is_named = isinstance(data, Mapping) and all(isinstance(key, str) and is_only_a_split(key) for key in data)
    return is_named and bool(data) and all(map(split_in, data))


def records_of(data: Any) -> Iterator[Record]:
    if is_by_split(data):
        for name, part in data.items():
            yield from ((image, {**cells, "split": split_in(name)}) for image, cells in records_of(part))
    elif isinstance(data, str | os.PathLike):
        _, manifest = find_layout(Data(path=str(Path(data).expanduser().absolute())), lambda warning: None)
        labels = label_cells([entry.labels for entry in manifest.entries])
        for file, label, entry in zip(manifest.files(), labels, manifest.entries, strict=True):
            yield file, {"label": label} | ({"group": entry.group} if entry.group else {})
    elif hasattr(data, "itertuples"):
        yield from _frame_records(data)
    elif hasattr(data, "cast_column"):
        yield from _hugging_face_records(data)
    elif isinstance(data, tuple | list) and len(data) == 2 and all(map(_is_a_sequence, data)):
        yield from array_records(*data)
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__") and _holds_pairs(data):
        yield from _dataset_records(data)
    else:
        raise InputError(f"A {type(data).__name__} cannot be read as labelled images. Give {KINDS}.")


def _is_a_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def _holds_pairs(data: Any) -> bool:
    if isinstance(data, Mapping) or not len(data):
        return False
    return isinstance(first := data[0], Mapping) or (isinstance(first, tuple | list) and len(first) >= 2)


def _image_key(row: Mapping[str, Any]) -> str:
    """The key of a row's image: one that holds pixels, names an image file, or has a usual name for that."""

    def holds_an_image(value: Any) -> bool:
        is_encoded = isinstance(value, bytes | Image.Image) or (isinstance(value, Mapping) and "bytes" in value)
        return is_encoded or getattr(value, "ndim", 0) > 1

    def names_an_image(value: Any) -> bool:
        return isinstance(value, str | os.PathLike) and suffix_of(str(value)) in SUFFIXES

    keys = list(row)
    usual = [keys[column] for column in columns_named(keys, "path", None)]
    found = [key for test in (holds_an_image, names_an_image) for key in (*usual, *keys) if test(row[key])] or usual
    if not found:
        raise InputError(f"None of the columns {', '.join(keys)} holds images or their paths. Name that one `path`.")
    return found[0]


def _frame_records(frame: Any) -> Iterator[Record]:
    rows = frame.rename(columns=str).astype(object).where(frame.notna().to_numpy(), None).to_dict("records")
    key = _image_key(rows[0]) if rows else ""
    return ((row.pop(key), row) for row in rows)


def _hugging_face_records(dataset: Any) -> Iterator[Record]:
    features, key = dataset.features.to_dict(), None
    for name, feature in dataset.features.items():
        if type(feature).__name__ == "Image":  # Its files are taken as they are, without decoding them.
            dataset, key = dataset.cast_column(name, type(feature)(decode=False)), key or name
    for row in dataset.with_format(None):
        key = key or _image_key(row)
        yield row.pop(key), with_class_names(row, features)


def _dataset_records(dataset: Any) -> Iterator[Record]:
    """A torch Dataset, or a list, of (image, label) pairs or of dicts. It is read once, so its transforms run once."""
    classes = getattr(dataset, "classes", None) or getattr(getattr(dataset, "dataset", None), "classes", None)
    for index in range(len(dataset)):
        item = dataset[index]
        if isinstance(item, Mapping):
            key = _image_key(item)
            yield item[key], {name: value for name, value in item.items() if name != key}
            continue
        label = item[1].tolist() if hasattr(item[1], "tolist") else item[1]
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        elif isinstance(label, list) and set(label) <= {0, 1}:
            label = [classes[place] if classes else place for place, is_given in enumerate(label) if is_given]
        yield item[0], {"label": classes[label] if classes and isinstance(label, int) else label}
