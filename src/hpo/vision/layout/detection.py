"""Chooses between a dataset's folders and its tables, and turns what was found into a `data` section."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.vision.data.decoding import FORMAT_NAMES
from hpo.vision.data.folders import CLASS_FOLDERS, label_by_patterns
from hpo.vision.data.image_lookup import ImageIndex
from hpo.vision.data.listing import Listing, list_files
from hpo.vision.data.own_images import require_exists, tables_of_splits
from hpo.vision.data.source import Source
from hpo.vision.layout.folders import find_folder_keys
from hpo.vision.layout.masks import find_masks
from hpo.vision.layout.matching import ImageTable, match_table, possible_tables
from hpo.vision.layout.readings import AmbiguousLayoutError, Keys, Reading, some_of
from hpo.vision.layout.tables import choose_tables, find_table_keys, has_labels, image_folders


def find_layout(data: Data, known_classes: Collection[str] = ()) -> Data:
    """Completes a `data` section whose `path` is absolute. The keys that it has already are kept.

    Args:
        known_classes: Those of a model that is to be scored on the images. They are evidence too.

    Raises:
        InputError: The images have no labels, or more than one reading is plausible.
    """
    given = Source.of(data, Path())
    assert given.path is not None
    require_exists(given.path)
    keys = (_of_folder if given.path.is_dir() else _of_table)(given.path, given, known_classes)
    section = data.model_dump(exclude_unset=True)
    for dotted, value in keys.items():
        name, _, inner = dotted.partition(".")
        if inner:
            section.setdefault(name, {}).setdefault(inner, value)
        elif name == "path" or value:
            section[name] = value if name == "path" else section.get(name, value)
    return Data.model_validate(section)


def _of_table(file: Path, given: Source, known: Collection[str]) -> Keys:
    root = file.parent
    if not given.images and (table := match_table(root, file.name, None, given)):
        return find_table_keys(root, {"train": table}, given, known)
    listing = list_files(root, given.images)
    if not listing.images and root.parent not in (Path.home(), Path(root.anchor)):
        # As with `annotations/train.csv` beside `images/`.
        beside = (each for each in root.parent.glob("[!.]*") if each.is_dir() and each != root)
        listing = list_files(root, [f"../{each.name}" for each in beside if os.access(each, os.R_OK)])
    listing = _without_masks(listing, given)
    if (table := match_table(root, file.name, ImageIndex(listing.inside(given.images)), given)) is None:
        raise InputError(
            f"No column of {file} names any of the {len(listing.images):,} images in and under its folder. If they "
            "are elsewhere, name their folder with --set data.images=FOLDER."
        )
    return _table_keys(listing, {"train": table}, given, known)


def _of_folder(root: Path, given: Source, known: Collection[str]) -> Keys:
    listing = _without_masks(list_files(root, given.images), given)
    named = {split: os.path.relpath(file, root) for file, split in tables_of_splits(root, given)}
    names = [] if given.splits and not named else list(dict.fromkeys([*named.values(), *possible_tables(listing)]))
    index, tables, faults = ImageIndex(listing.inside(given.images) if names else ()), list[ImageTable](), []
    for name in names:
        try:
            if table := match_table(root, name, index, given) or match_table(root, name, None, given):
                tables.append(table)
            elif name in named.values():
                raise InputError(f"No column of {root / name} names any of the images in {root}.")
        except InputError as error:
            if name in named.values() or isinstance(error, AmbiguousLayoutError):
                raise
            faults.append(error)
    labelled = [table for table in tables if table.name in named.values() or has_labels(table, given, known)]

    def by_tables() -> Keys:
        chosen = choose_tables(root, labelled, named, known)
        keys = _table_keys(listing, chosen, given, known)
        first, *others = chosen.values()
        if not (others or named or "/" in first.name):
            return keys | {"path": str(root / first.name)}
        return keys | {f"splits.{split}": table.name for split, table in chosen.items()}

    if named or (given.label_columns and labelled):
        return by_tables()
    try:
        by_folders = find_folder_keys(listing, given.splits, known)
    except AmbiguousLayoutError:
        if not labelled:
            raise
        by_folders = None
    if by_folders or given.splits:
        keys = {**(by_folders or {}), "exclude": [*listing.excluded, *(by_folders or {}).get("exclude", ())]}
        if labelled and _tables_add_to_folders(listing, keys, labelled):
            with suppress(InputError):
                table_keys = by_tables()
                if any(table_keys.get(key) for key in ("columns.split", "columns.group", "splits.val", "splits.test")):
                    return table_keys
        return keys
    if labelled:
        return by_tables()
    raise faults[0] if faults else _no_labels_error(listing, tables, given)


def _without_masks(listing: Listing, given: Source) -> Listing:
    return listing.without(given.exclude or find_masks(listing))


def _table_keys(listing: Listing, tables: dict[str, ImageTable], given: Source, known: Collection[str]) -> Keys:
    keys = find_table_keys(listing.root, tables, given, known) | {"exclude": list(listing.excluded)}
    looked_up = [table for table in tables.values() if table.is_looked_up]
    return keys | ({"images": image_folders(listing.root, looked_up)} if looked_up and not given.images else {})


def _tables_add_to_folders(listing: Listing, keys: Keys, tables: Sequence[ImageTable]) -> bool:
    """Whether the folders give no splits, and tables that agree with them list most of the images.

    Raises if such tables give other labels than the folders do.
    """
    patterns = {key.removeprefix("splits."): value for key, value in keys.items() if key.startswith("splits.")}
    entries = label_by_patterns(listing.without(keys["exclude"]), patterns)

    def agrees(table: ImageTable) -> bool:
        rows = [(row, entries[found[0]].labels) for row, found in enumerate(table.images) if found[0] in entries]
        classes = len({labels for _, labels in rows})
        pairs = ({(cells[row], labels) for row, labels in rows} for cells in table.columns.values())
        names_the_class = any(len(each) == len(dict(each)) == classes for each in pairs)
        is_one_hot = all(labels[0] in table.columns for _, labels in rows)
        return names_the_class or is_one_hot or not table.columns or any(len(found) > 1 for found in table.images)

    def covers_most(some: Sequence[ImageTable]) -> bool:
        return 2 * len({found[0] for table in some for found in table.images} & entries.keys()) > len(entries)

    if covers_most(differing := [table for table in tables if not agrees(table)]):
        classes = {entry.labels[0] for entry in entries.values()}
        by_folders = Reading(f"The folders: {some_of(classes)}", keys)
        by_tables = (Reading(f"The table {each.name}", {"splits.train": each.name}) for each in differing)
        question = f"The folders of {listing.root} and a table in it give different labels."
        raise AmbiguousLayoutError(question, [by_folders, *by_tables])
    return len(patterns) == 1 and covers_most(tables)


def _no_labels_error(listing: Listing, tables: Sequence[ImageTable], given: Source) -> InputError:
    root = listing.root
    if not listing.images:
        unread = listing.unread_formats()
        advice = f"Convert the {unread} file(s) to {FORMAT_NAMES}." if unread else f"hpo reads {FORMAT_NAMES}."
        return InputError(f"{root} holds no images. {advice}")
    if tables:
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
    folders = [folder for folder in listing.folders if folder and "/" not in folder]
    as_classes = Reading("", {"splits.train": CLASS_FOLDERS}).as_options()
    return InputError(
        f"No classes were found for the {len(listing.images):,} images in {root}: not in the names of their folders "
        f"or files, and not in a table. Put each of at least two classes in a folder, such as {root / 'cat' / '1.jpg'}"
        ", or add a table of paths and labels."
        + (f" If {some_of(folders)} are the classes, add {as_classes}" if len(folders) > 1 else "")
    )
