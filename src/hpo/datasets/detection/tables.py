"""Chooses among a dataset's tables, and works out the keys that read them."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.arrays import SPLITS
from hpo.datasets.detection.columns import (
    LABEL_WORDS,
    Columns,
    describe_labels,
    find_group_column,
    find_multi_label_keys,
    find_split_keys,
    has_unlabelled_rows,
    label_candidates,
    require_filled_label,
)
from hpo.datasets.detection.matching import ImageTable
from hpo.datasets.detection.readings import AmbiguousLayoutError, Keys, Reading
from hpo.datasets.readers.listing import folder_of
from hpo.datasets.readers.names import is_a_part, is_generic, split_in, words_in
from hpo.datasets.readers.tables import FOLDER_LABEL, columns_named, header_key
from hpo.datasets.source import Source


def has_labels(table: ImageTable, given: Source, known: Collection[str]) -> bool:
    if given.label_columns and given.label_columns != [FOLDER_LABEL]:
        return all(columns_named(list(table.columns), "label", name) for name in given.label_columns)
    if table.has_only_splits:
        return False
    return bool(label_candidates(table.columns, known)) or _has_class_folders(table)


def _has_class_folders(table: ImageTable) -> bool:
    names = {folder_of(images[0]).rpartition("/")[2] for images in table.images}
    return len(names) > 1 and not any(
        is_generic(name) or is_a_part(name) or split_in(name) or not name for name in names
    )


def folders_are_groups(table: ImageTable) -> bool:
    """Whether each folder holds the images of one patient, or of another of the table's groups."""
    group = find_group_column(table.columns)
    if group is None:
        return False
    folders = [folder_of(images[0]) for images in table.images]
    pairs = set(zip(folders, table.columns[group], strict=True))
    return len(pairs) == len(set(folders)) == len(set(table.columns[group]))


def choose_tables(
    root: Path, tables: Sequence[ImageTable], named: Mapping[str, str], known: Collection[str]
) -> dict[str, ImageTable]:
    """One table for each split that has any. `named` has those that the user has chosen."""
    by_split: dict[str | None, list[ImageTable]] = defaultdict(list)
    for table in (table for table in tables if table.name not in named.values()):
        if not any(_say_the_same(table, other) for other in by_split[table.split]):
            by_split[table.split].append(table)
    whole = by_split.pop(None, [])
    if "train" in named:
        whole = [table for table in tables if table.name == named["train"] and table.split is None]
    if whole and not ("train" in by_split and len(by_split) > 1):
        # It lists the images that the other tables do not, or else all of them.
        listed = {images[0] for table in whole for images in table.images}
        apart = {split: each for split, each in by_split.items() if each[0].images[0][0] not in listed}
        by_split = {**apart, "train": [*by_split.get("train", ()), *whole]}
    elif len(by_split) == 1 and not (known or named):
        by_split = {"train": by_split.popitem()[1]}
    by_split |= {split: [table for table in tables if table.name == name] for split, name in named.items()}
    for split, each in by_split.items():
        if len(each) > 1:
            readings = [Reading(f"{t.name}, with {len(t.images):,} images", {f"splits.{split}": t.name}) for t in each]
            raise AmbiguousLayoutError(f"{root} has several tables of labelled images.", readings)
    return {split: by_split[split][0] for split in SPLITS if by_split.get(split)}


def _say_the_same(one: ImageTable, other: ImageTable) -> bool:
    """As a list and its JSON copy do, in any order of rows. One of them may leave the labels to the folders."""
    if not (one.columns and other.columns):
        return sorted(one.images) == sorted(other.images)
    first, second = (sorted(zip(table.images, *table.columns.values(), strict=True)) for table in (one, other))
    return first == second


def find_table_keys(root: Path, tables: dict[str, ImageTable], given: Source, known: Collection[str]) -> Keys:
    """The keys for the columns of these tables. The first decides, and any that lacks its label is removed."""
    first = next(iter(tables.values()))
    file = root / first.name
    keys: Keys = {"columns.path": first.path_column, "join": list(first.joined)} | find_split_keys(
        file, first.columns, given
    )
    group = given.columns.get("group", find_group_column(first.columns))
    free = {name: cells for name, cells in first.columns.items() if name not in (keys.get("columns.split"), group)}
    label = _label(file, first, free, group, given, known)
    keys |= {"columns.label": label} | ({"columns.group": group} if group and group not in label else {})
    if label == [FOLDER_LABEL]:
        return keys

    def cells(table: ImageTable, name: str) -> list[str]:
        found = columns_named(list(table.columns), "label", name)
        return list(table.columns.values())[found[0]] if found else []

    for split in [split for split, table in tables.items() if not all(cells(table, name) for name in label)]:
        del tables[split]
    columns = {name: [cell for table in tables.values() for cell in cells(table, name)] for name in label}
    return keys | _labelling_keys(file, label, columns, given)


def _labelling_keys(file: Path, label: list[str], columns: Columns, given: Source) -> Keys:
    keys = {} if given.label_separator or given.is_single_label else find_multi_label_keys(file, label, columns, given)
    if keys or given.multi_label:
        return keys
    return {"skip_unlabelled": True} if has_unlabelled_rows(label, columns) else {}


def _label(
    file: Path, table: ImageTable, free: Columns, group: str | None, given: Source, known: Collection[str]
) -> list[str]:
    """The label's columns. `free` are those that have no other role."""
    headers = list(table.columns)
    has = f"Besides '{table.path_column}', it has {', '.join(headers) or 'none'}."
    if given.label_columns == [FOLDER_LABEL]:
        return [FOLDER_LABEL]
    if given.label_columns:
        for name in (name for name in given.label_columns if not columns_named(headers, "label", name)):
            raise InputError(f"{file} has no column '{name}', which data.columns.label names. {has}")
        return [headers[columns_named(headers, "label", name)[0]] for name in given.label_columns]
    candidates = label_candidates(free, known)
    is_by_folders = not candidates and _has_class_folders(table)
    if is_by_folders and not folders_are_groups(table):
        return [FOLDER_LABEL]
    if not (known or any(len(each) > 1 or LABEL_WORDS.intersection(words_in(each[0])) for each in candidates)):
        require_filled_label(file, free)
    if is_by_folders:
        return [FOLDER_LABEL]
    if not candidates and group in table.columns and header_key(str(group)) in ("group", "subject"):
        candidates = label_candidates({str(group): table.columns[str(group)]}, known)  # A class may be called so.
    if not candidates:
        wanted = "the model's classes" if known else "two or more classes"
        raise InputError(f"No column of {file} seems to hold {wanted}. {has} Name one: --set data.columns.label=NAME")
    if len(candidates) > 1:
        readings = [Reading(describe_labels(each, free), {"columns.label": each}) for each in candidates]
        raise AmbiguousLayoutError(f"Several columns of {file} could be the label.", readings)
    return candidates[0]


def image_folders(root: Path, tables: Collection[ImageTable]) -> list[str]:
    """The value of `data.images`: the top folders of the images that the rows name."""

    def top_folder(image: str) -> str:
        names = folder_of(image).split("/")
        return "/".join(names[: 1 + names.count(os.pardir)]) or os.curdir

    tops = {frozenset(map(top_folder, images)) for table in tables for images in table.images}
    everywhere = sorted(frozenset.intersection(*tops))
    if len(everywhere) > 1:
        readings = [Reading(f"The images in {folder}", {"images": folder}) for folder in everywhere]
        raise AmbiguousLayoutError(f"Several folders in {root} hold images of the same names.", readings)
    folders = frozenset.union(*tops)
    return [os.curdir] if os.curdir in folders else sorted(folders)
