"""Checks a `data` section that has no keys of a layout, for signs that the default reading is wrong."""

from collections.abc import Iterator
from contextlib import suppress

from hpo.core.errors import InputError
from hpo.datasets.detection.columns import find_separator
from hpo.datasets.detection.folders import find_folder_keys
from hpo.datasets.detection.masks import find_masks
from hpo.datasets.detection.readings import AmbiguousLayoutError, Keys, Reading, some_of
from hpo.datasets.manifest import INIT_ADVICE, Manifest, user_path
from hpo.datasets.readers.folders import default_splits
from hpo.datasets.readers.listing import list_files
from hpo.datasets.readers.names import is_generic, split_in
from hpo.datasets.source import Source


def misreading_warnings(source: Source, manifest: Manifest) -> Iterator[str]:
    """Warns where `init` would read the images otherwise, and raises where the classes are clearly none."""
    assert source.path is not None
    classes = {label for entry in manifest.entries for label in entry.labels}
    found = f"With no keys that say otherwise, the classes in {user_path(source.path)} are {some_of(classes)}."
    keys, is_certain = _better_keys(source, classes)
    if keys is None:
        return
    advice = f"The data seems to need {Reading('', keys).as_options()}" if keys else INIT_ADVICE
    if is_certain:
        confirm = "splits: {train: <class>/**}" if source.path.is_dir() else "multi_label: false"
        raise InputError(f"{found} {advice}\nIf they are right, add `{confirm}` to `data`.")
    yield f"{found} {advice}"


def _better_keys(source: Source, classes: set[str]) -> tuple[Keys | None, bool]:
    """None if the default reading seems right, and empty if it seems wrong and no better one is clear."""
    assert source.path is not None
    if not source.path.is_dir():
        separator = find_separator(classes)
        is_open = separator and not (source.multi_label or source.is_single_label)
        return ({"label_separator": separator}, separator == "|") if is_open else (None, False)
    if source.splits or source.exclude:
        return None, False
    everything = list_files(source.path)
    listing, keys = everything.without(find_masks(everything)), Keys()
    with suppress(AmbiguousLayoutError):
        keys = find_folder_keys(listing, {}, ()) or {}
    excluded = [*listing.excluded, *keys.pop("exclude", ())]
    if not excluded and keys == {f"splits.{split}": each for split, each in default_splits(everything).items()}:
        return None, False
    has_only_masks_beside = bool(listing.excluded) and not keys
    are_splits = sum(bool(split_in(name)) for name in classes) > 1 and len(keys) > 1
    is_certain = are_splits or (has_only_masks_beside and any(map(is_generic, classes)))
    return keys | ({"exclude": excluded} if keys and excluded else {}), is_certain
