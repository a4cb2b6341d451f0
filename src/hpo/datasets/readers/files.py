"""Lists the user's own image files, from folders, tables or both, with their labels, splits and groups."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.manifest import Manifest, ManifestEntry, clean, errors_with_user_paths, user_path
from hpo.datasets.readers.folders import list_folder
from hpo.datasets.readers.listing import CLASS, GROUP, compile_pattern
from hpo.datasets.readers.tables import FOLDER_LABEL, list_tables
from hpo.datasets.source import Source


@errors_with_user_paths()
def list_images(path: Path, source: Source) -> Manifest:
    """Lists the images that the keys of `data` describe, sorted by path."""
    require_exists(path)
    if not path.is_dir():
        if source.splits:
            raise InputError(f"data.splits starts from a folder, and {path} is a file. Name its folder as data.path.")
        manifest = list_tables(path.parent, [(path, "train")], source)
    else:
        manifest = _list_splits(path, source)
    manifest = _with_groups(manifest.with_class_names(source.class_names), source)
    # Sorted, so that the splits depend neither on the order of CSV rows nor on the file system's order.
    manifest.entries.sort(key=lambda entry: clean(entry.path))
    return replace(manifest, warnings=list(map(user_path, manifest.warnings)))


def _list_splits(root: Path, source: Source) -> Manifest:
    tables = tables_of_splits(root, source)
    patterns = {
        split: [each for each in places if not _is_table(root, each)] for split, places in source.splits.items()
    }
    if not tables:
        _require_no_table_keys(source)
    elif not any(patterns.values()):
        return list_tables(root, tables, source)
    of_tables = list_tables(root, tables, source, counts_unlisted=False) if tables else None
    return list_folder(root, replace(source, splits=patterns), of_tables)


def _require_no_table_keys(source: Source) -> None:
    """Refuses the keys that describe a table, where there is none for them to describe."""
    has_table_of_groups = any(GROUP not in place for place in source.groups)
    roles = source.columns.keys() - ({"path", "group"} if has_table_of_groups else set())
    given = {f"columns.{role}": source.columns[role] for role in roles} | {
        "columns.label": source.label_columns,
        "images": source.images and not has_table_of_groups,
        "split_values": source.split_values,
        "label_separator": source.label_separator,
        "join": source.join,
        "sheet": source.sheet and not has_table_of_groups,
        "skip_unlabelled": source.skip_unlabelled,
    }
    for key in (key for key, value in given.items() if value):
        advice = (
            f"For groups that paths name, write a pattern such as `groups: '**/{GROUP}_*'`. For those in a table, "
            "name it too, as in `groups: metadata.csv`."
            if key == "columns.group"
            else "Remove it, or name the table in data.path or data.splits."
        )
        raise InputError(f"data.{key} describes a table, and the classes here come from paths. {advice}")


def group_patterns(source: Source) -> list[str]:
    """The patterns by which the images' paths name their groups. A later one goes before an earlier one."""
    places = (*(place for places in source.splits.values() for place in places), *source.groups)
    return [place for place in places if GROUP in place]


def groups_in_paths(pattern: str, entries: Sequence[ManifestEntry]) -> dict[str, str]:
    matches = map(compile_pattern(pattern).fullmatch, (entry.path for entry in entries))
    return {match[0]: clean(match["group"]) for match in matches if match}


def _with_groups(manifest: Manifest, source: Source) -> Manifest:
    """Adds the groups that `data.groups` gives, and those that the patterns of `data.splits` name."""
    in_splits = [place for places in source.splits.values() for place in places if GROUP in place]
    if not (source.groups or in_splits):
        return manifest
    groups: dict[str, str | None] = {}
    for place in (*in_splits, *source.groups):
        if GROUP in place:
            found = groups_in_paths(place, manifest.entries)
        else:
            found = _groups_in_table(manifest.root, place, source)
        if not any(found.get(entry.path) for entry in manifest.entries):
            raise InputError(f"{place} gives none of the images in {manifest.root} a group. Correct it, or remove it.")
        groups |= found
    entries = [replace(entry, group=groups.get(entry.path) or entry.group) for entry in manifest.entries]
    alone = [entry.path for entry in entries if entry.group is None]
    warnings = [f"{len(alone):,} image(s) have no group, so each may land in any split: {path}" for path in alone[:1]]
    return replace(manifest, entries=entries, warnings=[*manifest.warnings, *warnings])


def _groups_in_table(root: Path, place: str, source: Source) -> dict[str, str]:
    if not (root / place).is_file():
        raise InputError(f"There is no table {root / place}. In data.groups, give a table or a pattern with {GROUP}.")
    only_groups = replace(source, label_columns=[FOLDER_LABEL], join=(), columns={**source.columns, "split": ""})
    entries = list_tables(root, [(root / place, "train")], only_groups, counts_unlisted=False).entries
    return {entry.path: entry.group for entry in entries if entry.group}


def require_exists(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a folder of images, or a table of them.")


def tables_of_splits(root: Path, source: Source) -> list[tuple[Path, str]]:
    """The tables in `data.splits`, each with its split."""
    places = ((place, split) for split, places in source.splits.items() for place in places)
    return [(root / place, split) for place, split in places if _is_table(root, place)]


def _is_table(root: Path, place: str) -> bool:
    if CLASS in place:
        return False
    if not (root / place).exists():
        raise InputError(
            f"{root / place}, in data.splits, does not exist. Give a table, a folder or a {CLASS} pattern."
        )
    return not (root / place).is_dir()
