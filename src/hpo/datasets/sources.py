"""Lists all the images of a `data` section: those at each of its paths, with the corrections of `data.relabel`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.detection.detection import find_layout
from hpo.datasets.manifest import Manifest
from hpo.datasets.opening import open_source
from hpo.datasets.readers.files import groups_in_paths, list_images
from hpo.datasets.readers.listing import GROUP
from hpo.datasets.readers.path_lists import relabelled
from hpo.datasets.source import Source


def list_sources(source: Source) -> Manifest:
    """The images at the first path are read by the keys of `data`, and the others by their own layouts."""
    assert source.path is not None
    return _completed(list_images(source.path, source), source)


def detect_and_list(data: Data, warn: Callable[[str], None], known: Collection[str] = ()) -> tuple[Data, Manifest]:
    """As `list_sources`, for a section whose keys have yet to be worked out. Also returns it with those keys."""
    first, manifest = find_layout(data.model_copy(update={"path": data.first_path}), warn, known)
    data = first.model_copy(update={"path": [first.path, *data.path[1:]]}) if isinstance(data.path, list) else first
    return data, _completed(manifest, replace(open_source(data, Path()), known_classes=known))


def _completed(manifest: Manifest, source: Source) -> Manifest:
    for data in source.further:
        manifest = _joined(manifest, data, source)
    return relabelled(manifest, source.relabel, multi_label=source.multi_label) if source.relabel else manifest


def _joined(manifest: Manifest, data: Data, source: Source) -> Manifest:
    """Adds the images of a further path. They follow the others, under their absolute paths."""
    warnings = list(manifest.warnings)
    classes = {label for entry in manifest.entries for label in entry.labels}
    try:
        data, added = find_layout(data, warnings.append, {*classes, *source.class_names, *source.known_classes})
    except InputError as error:
        raise InputError(
            f"{error}\nA further path takes such keys in data.path itself: [FIRST, {{path: {data.path}, KEY: VALUE}}]."
        ) from None
    if data.is_multi_label and not source.multi_label:
        raise InputError(f"{data.path} gives an image several labels, and {source.path} one. Set data.multi_label.")
    groups: dict[str, str] = {}
    for pattern in (each for each in source.groups if GROUP in each):
        groups |= groups_in_paths(pattern, added.entries)
    entries = [
        replace(entry, path=file, group=groups.get(entry.path) or entry.group)
        for entry, file in zip(added.entries, added.files(), strict=True)
    ]
    known_files = set(manifest.files())
    if repeated := [entry.path for entry in entries if entry.path in known_files]:
        raise InputError(f"{repeated[0]} is at two of the places in data.path. Name each folder or table once.")
    if any(entry.group for entry in manifest.entries) and not any(entry.group for entry in entries):
        warnings.append(f"The images at {data.path} have no groups, unlike the others, so each may land in any split.")
    if new := sorted({label for entry in entries for label in entry.labels} - classes):
        warnings.append(f"{data.path} adds {len(new):,} class(es), such as '{new[0]}'.")
    left_out = manifest.left_out | {str(added.root / path): reason for path, reason in added.left_out.items()}
    return Manifest(manifest.root, [*manifest.entries, *entries], [*warnings, *added.warnings], left_out)
