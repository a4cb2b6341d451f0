"""Reads the data that a Python program holds. Its libraries are told by their attributes, and are not imported."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.containers.packed_files import with_class_names
from hpo.datasets.containers.records import Record, array_records, class_name, frame_rows, label_cells
from hpo.datasets.decoding import SUFFIXES
from hpo.datasets.detection.detection import find_layout
from hpo.datasets.readers.listing import suffix_of
from hpo.datasets.readers.names import is_only_a_split, split_in
from hpo.datasets.readers.sheets import as_plain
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
    rows = frame_rows(frame)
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
    names = _class_names(dataset)
    if any(each is None for each in names):  # Names for some images and numbers for others would split the classes.
        names = [None] * len(dataset)
    for index in range(len(dataset)):
        item = dataset[index]
        if isinstance(item, Mapping):
            key = _image_key(item)
            yield item[key], {name: value for name, value in item.items() if name != key}
        else:
            yield item[0], {"label": class_name(_label_of(item[1]), names[index])}


def _label_of(target: Any) -> Any:
    """A label, or a list of the places that are 1 in a one-hot or multi-hot row."""
    label = as_plain(target)
    if isinstance(label, list) and len(label) == 1:
        return label[0]
    if isinstance(label, list) and set(label) <= {0, 1}:
        return [place for place, is_given in enumerate(label) if is_given]
    return label


def _class_names(dataset: Any) -> list[Any]:
    """For each item, the `classes` that its label counts among. None where they are not known to fit."""
    classes = getattr(dataset, "classes", None)
    if classes is None and hasattr(dataset, "cumulative_sizes"):  # A ConcatDataset, whose parts number their own.
        return [names for part in dataset.datasets for names in _class_names(part)]
    if classes is None and hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # A Subset.
        names = _class_names(dataset.dataset)
        return [names[index] for index in dataset.indices]
    return [classes if hasattr(classes, "__len__") and _keeps_numbers(dataset) else None] * len(dataset)


def _keeps_numbers(dataset: Any) -> bool:
    """Whether every class still has its own number after the dataset's `target_transform`, if it has one."""
    transform = getattr(dataset, "target_transform", None) or int
    try:
        return all(_label_of(transform(number)) in (number, [number]) for number in range(len(dataset.classes)))
    except Exception:  # It is the user's code, and may take only the labels that occur.
        return False
