"""Chooses between a dataset's folders and its tables, and turns what was found into a `data` section."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.containers.archives import is_archive
from hpo.datasets.decoding import FORMAT_NAMES
from hpo.datasets.detection.class_names import find_class_names
from hpo.datasets.detection.columns import find_group_column, has_splits, label_candidates, require_filled_label
from hpo.datasets.detection.folders import find_folder_keys
from hpo.datasets.detection.groups import find_groups_in_paths
from hpo.datasets.detection.joins import with_joins
from hpo.datasets.detection.masks import find_masks
from hpo.datasets.detection.matching import ImageTable, match_table, possible_tables
from hpo.datasets.detection.readings import AmbiguousLayoutError, Keys, Reading, some_of
from hpo.datasets.detection.tables import choose_tables, find_table_keys, folders_are_groups, has_labels, image_folders
from hpo.datasets.detection.unexplained import UNREAD_TABLES, require_explained, unused_split_warnings
from hpo.datasets.manifest import Manifest, ManifestEntry, errors_with_user_paths, user_path
from hpo.datasets.opening import open_source
from hpo.datasets.readers.files import list_images, require_exists, tables_of_splits
from hpo.datasets.readers.folders import CLASS_FOLDERS, label_by_patterns
from hpo.datasets.readers.image_lookup import ImageIndex
from hpo.datasets.readers.listing import Listing, compile_pattern, folder_of, list_files, suffix_of
from hpo.datasets.readers.names import split_in
from hpo.datasets.readers.table_formats import JSON_SUFFIXES, read_text
from hpo.datasets.readers.tables import FOLDER_LABEL, columns_named
from hpo.datasets.source import Source

_KEYS_OF_SPLITS = ("columns.split", "splits.val", "splits.test")
_HELD_OUT = ("val", "test")
_FEWEST_PER_CLASS = 3


@errors_with_user_paths()
def find_layout(data: Data, warn: Callable[[str], None], known_classes: Collection[str] = ()) -> tuple[Data, Manifest]:
    """Completes a `data` section whose `path` is absolute, and lists its images. The keys that it has are kept.

    Args:
        known_classes: Those of a model that is to be scored on the images. They are evidence too.

    Raises:
        InputError: The images have no labels, or more than one reading is plausible.
    """
    given = open_source(data, Path())
    assert given.path is not None
    require_exists(given.path)
    if given.path.is_dir():
        keys = _of_folder(given.path, given, known_classes, lambda warning: warn(user_path(warning)))
    else:
        keys = _of_table(given.path, given, known_classes)
        for warning in () if known_classes else unused_split_warnings(given.path, keys):
            warn(warning)
    if "path" in keys and given.path != Path(str(data.path)):  # The table is inside an archive, or was made from one.
        keys["splits.train"] = os.path.relpath(keys.pop("path"), given.path)
    section = data.model_dump(exclude_unset=True)
    for dotted, value in keys.items():
        name, _, inner = dotted.partition(".")
        if inner:
            section.setdefault(name, {}).setdefault(inner, value)
        elif name == "path" or value:
            section[name] = value if name == "path" else section.get(name, value)

    def list_by_keys() -> Manifest:
        source = replace(open_source(Data.model_validate(section), Path()), known_classes=known_classes)
        assert source.path is not None
        return list_images(source.path, source)

    manifest = list_by_keys()
    has_groups = "groups" in section or section.get("columns", {}).get("group")
    groups = None if has_groups else find_groups_in_paths(manifest.entries)
    if groups and groups.doubtful_names:
        warn(groups.advice())
    elif groups:
        section["groups"] = [groups.pattern]
        manifest = list_by_keys()
    if "class_names" not in section and (names := find_class_names(manifest.entries, known_classes)):
        section["class_names"], manifest = names, manifest.with_class_names(names)
        if spellings := [f"'{label}' as '{name}'" for label, name in names.items() if name]:
            warn(
                f"{len(spellings):,} label(s) are read as another spelling of their class, such as {spellings[0]}. To "
                "keep them apart, add --set 'data.class_names={}'."
            )
    if {("-1",), ("0",)} <= {entry.labels for entry in manifest.entries}:
        warn("""The label -1 is read as a class. If it means no label, add --set 'data.class_names={"-1": ""}'.""")
    return Data.model_validate(section), manifest


def _of_table(file: Path, given: Source, known: Collection[str]) -> Keys:
    root = file.parent
    beside_it = possible_tables(
        Listing(root, others=[each.name for each in sorted(root.glob("[!.]*")) if each != file])
    )
    if not given.images and (table := match_table(root, file.name, None, given)):
        return find_table_keys(root, {"train": with_joins(root, table, beside_it, None, given, known)}, given, known)
    fewest_words = 1 if file.suffix.lower() in JSON_SUFFIXES else 2  # JSON needs no white space between its records.
    if len(read_text(file, given.sheet).split()) < fewest_words:
        raise InputError(f"{file} has no rows. Add a row for each image.")
    listing = list_files(root, given.images)
    if not listing.images and root.parent not in (Path.home(), Path(root.anchor)):
        # As with `annotations/train.csv` beside `images/`.
        beside = (each for each in root.parent.glob("[!.]*") if each.is_dir() and each != root)
        listing = list_files(root, [f"../{each.name}" for each in beside if os.access(each, os.R_OK)])
    listing = _without_masks(listing, given)
    index = ImageIndex(listing.inside(given.images))
    if (table := match_table(root, file.name, index, given)) is None:
        raise InputError(
            f"No column of {file} names any of the {len(listing.images):,} images in and under its folder. If they "
            "are elsewhere, name their folder with --set data.images=FOLDER."
        )
    return _table_keys(listing, {"train": with_joins(root, table, beside_it, index, given, known)}, given, known)


def _of_folder(root: Path, given: Source, known: Collection[str], warn: Callable[[str], None]) -> Keys:
    listing = _without_masks(list_files(root, given.images), given)
    named = {split: os.path.relpath(file, root) for file, split in tables_of_splits(root, given)}
    tables, faults = (
        ([], []) if given.splits and not named else _match_tables(listing, list(named.values()), given, known)
    )
    labelled = [table for table in tables if table.name in named.values() or has_labels(table, given, known)]
    if named or (
        (given.label_columns or "path" in given.columns)
        and not given.groups
        and any(table.split not in _HELD_OUT for table in labelled)
    ):
        keys = _by_tables(listing, labelled, named, given, known)
    elif (found := _by_folders_or_tables(listing, tables, labelled, given, known)) is not None:
        keys = found
    else:
        raise faults[0] if faults else _no_labels_error(listing, tables, given)

    if not (given.splits or given.exclude or given.columns or given.label_columns or known):
        require_explained(listing, keys, tables)
    if listing.excluded and not given.exclude:
        warn(f"The images that match {', '.join(listing.excluded)} look like segmentation masks, so they are not used.")
    if not any(keys.get(key) for key in _KEYS_OF_SPLITS):
        used = keys.get("splits.train", os.path.relpath(keys.get("path", root), root))
        unused = [table.name for table in tables if table.name != used and _may_give_splits(table)]
        if unused:
            warn(
                f"{some_of(unused)} in {root} may give the dataset's own splits, but in a form that is not read, so "
                "hpo cuts its own. To keep them, put labels and splits in one table, or give each split a table."
            )
    return keys


def _may_give_splits(table: ImageTable) -> bool:
    """A competition's test.csv has ids alone, and gives none."""
    is_a_list = table.name.lower().endswith(".txt")
    return table.has_only_splits or (table.split in _HELD_OUT and is_a_list)


def _match_tables(
    listing: Listing, named: list[str], given: Source, known: Collection[str]
) -> tuple[list[ImageTable], list[InputError]]:
    """The tables of images, and the faults of the files that could not be read. Those `named` must be tables."""
    root, names = listing.root, list(dict.fromkeys([*named, *possible_tables(listing)]))
    index, tables, faults = ImageIndex(listing.inside(given.images) if names else ()), [], []
    for name in names:
        try:
            if name in given.join:
                continue
            if table := match_table(root, name, index, given) or match_table(root, name, None, given):
                tables.append(table)
            elif name in named:
                raise InputError(f"No column of {root / name} names any of the images in {root}.")
        except InputError as error:
            if name in named or isinstance(error, AmbiguousLayoutError):
                raise
            faults.append(error)
    joined: list[ImageTable] = []
    for table in sorted(
        tables, key=lambda table: (table.name not in named, table.has_only_splits, -len(table.columns))
    ):
        if not any(table.name in each.joined for each in joined):
            others = [name for name in names if name not in (table.name, *named, *(each.name for each in joined))]
            joined.append(with_joins(root, table, others, index if table.is_looked_up else None, given, known))
    return sorted(joined, key=lambda table: names.index(table.name)), faults


def _by_tables(
    listing: Listing, tables: Sequence[ImageTable], named: Mapping[str, str], given: Source, known: Collection[str]
) -> Keys:
    chosen = choose_tables(listing.root, tables, named, known)
    keys = _table_keys(listing, chosen, given, known)
    first, *others = chosen.values()
    if not (others or named or "/" in first.name):
        return keys | {"path": str(listing.root / first.name)}
    return keys | {f"splits.{split}": table.name for split, table in chosen.items()}


def _by_folders_or_tables(
    listing: Listing,
    all_tables: Sequence[ImageTable],
    tables: Sequence[ImageTable],
    given: Source,
    known: Collection[str],
) -> Keys | None:
    """The folders go first, unless their classes are in doubt, or tables that agree with them add splits or groups.

    `tables` are those of `all_tables` that have labels.
    """
    try:
        keys = find_folder_keys(listing, given.splits, known) or {}
    except AmbiguousLayoutError:
        if not tables:
            raise
        keys = {}
    if not (keys or given.splits):
        return _by_tables(listing, tables, {}, given, known) if tables else None
    keys["exclude"] = [*listing.excluded, *keys.get("exclude", ())]
    if not all_tables:
        return keys
    patterns = {key.removeprefix("splits."): value for key, value in keys.items() if key.startswith("splits.")}
    entries = label_by_patterns(listing.without(keys["exclude"]), patterns)
    for table in all_tables:
        if not (given.splits or known) and folders_are_groups(table) and _covers_most([table], entries):
            require_filled_label(listing.root / table.name, table.columns)
    if not tables:
        return keys | _group_table_keys(listing, all_tables, entries, given)
    trained = Counter(entry.labels for entry in entries.values() if entry.split == "train")
    held_out = {entry.labels for entry in entries.values() if entry.split != "train"}
    if not known and (median(trained.values()) < _FEWEST_PER_CLASS or (held_out and not held_out & trained.keys())):
        return _by_tables(listing, tables, {}, given, known)  # The folders are patients or videos.
    if _covers_most(differing := [table for table in tables if not _agrees(table, entries)], entries):
        by_folders = Reading(f"The folders: {some_of(entry for (entry,) in trained)}", keys)
        by_tables = (Reading(f"The table {each.name}", {"splits.train": each.name}) for each in differing)
        question = f"The labels in {listing.root} could come from its folders or from a table."
        raise AmbiguousLayoutError(question, [by_folders, *by_tables])
    if len(patterns) == 1 and _covers_most(tables, entries):
        try:
            table_keys = _by_tables(listing, tables, {}, given, known)
        except InputError:  # Splits are worth a question. Any other fault leaves the folders as they are.
            if len({table.split for table in tables}) > 1 or any(has_splits(table.columns) for table in tables):
                raise
        else:
            if any(table_keys.get(key) for key in (*_KEYS_OF_SPLITS, "columns.group")):
                is_numbered = not known and _numbers_the_folders(tables, table_keys["columns.label"], entries)
                return table_keys | ({"columns.label": [FOLDER_LABEL]} if is_numbered else {})
    held_out_keys = _held_out_table_keys(listing, tables, keys, entries, given)
    return keys | (held_out_keys or _group_table_keys(listing, all_tables, entries, given))


def _numbers_the_folders(tables: Sequence[ImageTable], label: list[str], entries: Mapping[str, ManifestEntry]) -> bool:
    """Whether a joined table has only numbers for the classes that the images' own folders name."""
    cells = [cell for table in tables if table.joined for cell in table.columns.get(label[0], ())]
    are_named = all(entry.labels == (folder_of(path).rpartition("/")[2],) for path, entry in entries.items())
    return len(label) == 1 and bool(cells) and all(map(str.isdigit, cells)) and are_named


def _group_table_keys(
    listing: Listing, tables: Sequence[ImageTable], entries: Mapping[str, ManifestEntry], given: Source
) -> Keys:
    """The keys for a table that gives groups, such as patients, to images whose folders give their classes."""
    for table in tables:
        column = given.columns.get("group", find_group_column(table.columns))
        if column and columns_named(list(table.columns), "group", column) and _covers_most([table], entries):
            keys = {"groups": table.name, "columns.path": table.path_column, "columns.group": column}
            return keys | ({"images": image_folders(listing.root, [table])} if table.is_looked_up else {})
    return {}


def _held_out_table_keys(
    listing: Listing, tables: Sequence[ImageTable], keys: Keys, entries: Mapping[str, ManifestEntry], given: Source
) -> Keys:
    """The keys for tables that label the val or test images, where class folders label only the training images."""
    classes = {label for entry in entries.values() for label in entry.labels}

    def labels_other_images(table: ImageTable) -> bool:
        candidates = label_candidates(table.columns, classes)
        varies = any(len(set(table.columns[label[0]])) > 1 for label in candidates)  # Unlike a placeholder.
        return varies and not any(found[0] in entries for found in table.images)

    lacking = [split for split in _HELD_OUT if f"splits.{split}" not in keys]
    useful = [table for table in tables if table.split in lacking and labels_other_images(table)]
    if not useful:
        return {}
    chosen = choose_tables(listing.root, useful, {}, classes)
    table_keys = _table_keys(listing, chosen, given, classes)
    # A `test` folder beside the class folders is excluded, or it would be a class. Its table takes over if it has all.
    unlisted = set(listing.images) - {found[0] for table in chosen.values() for found in table.images}
    for pattern in (pattern for pattern in keys["exclude"] if pattern not in listing.excluded):
        if any(map(compile_pattern(pattern).fullmatch, unlisted)):
            table_keys["exclude"].append(pattern)
    if unlisted.issuperset(listing.without(table_keys["exclude"]).images):
        return {}
    return table_keys | {f"splits.{split}": table.name for split, table in chosen.items()}


def _without_masks(listing: Listing, given: Source) -> Listing:
    return listing.without(given.exclude or find_masks(listing))


def _table_keys(listing: Listing, tables: dict[str, ImageTable], given: Source, known: Collection[str]) -> Keys:
    keys = find_table_keys(listing.root, tables, given, known) | {"exclude": list(listing.excluded)}
    looked_up = [table for table in tables.values() if table.is_looked_up]
    return keys | ({"images": image_folders(listing.root, looked_up)} if looked_up and not given.images else {})


def _agrees(table: ImageTable, entries: Mapping[str, ManifestEntry]) -> bool:
    """Whether the table gives the classes that the folders do, or none."""
    rows = [(row, entries[found[0]].labels) for row, found in enumerate(table.images) if found[0] in entries]
    classes = len({labels for _, labels in rows})
    pairs = ({(cells[row], labels) for row, labels in rows} for cells in table.columns.values())
    names_the_class = any(len(each) == len(dict(each)) == classes for each in pairs)
    is_one_hot = all(labels[0] in table.columns for _, labels in rows)
    others = {name: cells for name, cells in table.columns.items() if name != find_group_column(table.columns)}
    others = {name: cells for name, cells in others.items() if not has_splits({name: cells})}
    relies_on_folders = not label_candidates(others, ()) or any(len(found) > 1 for found in table.images)
    return names_the_class or is_one_hot or relies_on_folders


def _covers_most(tables: Sequence[ImageTable], entries: Mapping[str, ManifestEntry]) -> bool:
    return 2 * len({found[0] for table in tables for found in table.images} & entries.keys()) > len(entries)


def _no_labels_error(listing: Listing, tables: Sequence[ImageTable], given: Source) -> InputError:
    root = listing.root
    if not listing.images:
        if archives := [name for name in listing.others if is_archive(root / name)]:
            return InputError(f"{root} holds no images, but the archive {archives[0]}. Name that file in its place.")
        unread = listing.unread_formats()
        advice = f"Convert the {unread} file(s) to {FORMAT_NAMES}." if unread else f"hpo reads {FORMAT_NAMES}."
        return InputError(f"{root} holds no images. {advice}")
    if tables:
        require_filled_label(root / tables[0].name, tables[0].columns)
        wanted = f"a column '{given.label_columns[0]}'" if given.label_columns else "a column that looks like labels"
        return InputError(
            f"{root / tables[0].name} lists images, but lacks {wanted}. Its other columns are: "
            f"{', '.join(tables[0].columns) or 'none'}. Name one with --set data.columns.label=NAME."
        )
    if listing.excluded and not given.exclude:
        return InputError(
            f"{root} looks like a segmentation set: it has images, and masks ({', '.join(listing.excluded)}), which "
            "are not classes. hpo classifies whole images. Put each class in a folder, or add a table of labels."
        )
    if unread_tables := [name for name in listing.others if suffix_of(name) in UNREAD_TABLES]:
        return InputError(
            f"The labels of the images in {root} may be in {unread_tables[0]}, a format that is not read. Save them as "
            "a CSV file with a column of file names and one of labels, in the same folder."
        )
    folders = [folder for folder in listing.folders if folder and "/" not in folder and not split_in(folder)]
    as_classes = Reading("", {"splits.train": CLASS_FOLDERS}).as_options()
    return InputError(
        f"No classes were found for the {len(listing.images):,} images in {root}: not in the names of their folders "
        f"or files, and not in a table. Put each of at least two classes in a folder, such as {root / 'cat' / '1.jpg'}"
        ", or add a table of paths and labels."
        + (f" If {some_of(folders)} are the classes, add {as_classes}" if len(folders) > 1 else "")
    )
