"""Holds a guess to the rule that it must explain all the evidence, and asks where it does not."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.detection.masks import twin_patterns
from hpo.datasets.detection.matching import ImageTable, possible_tables
from hpo.datasets.detection.readings import AmbiguousLayoutError, Keys, Reading, some_of
from hpo.datasets.readers.listing import CLASS, Listing, suffix_of
from hpo.datasets.readers.names import split_in, words_in
from hpo.datasets.readers.table_formats import read_text

UNREAD_TABLES = (".xls", ".ods", ".xml", ".mat")
_SPLIT_WORDS = {"split", "splits", "partition", "setid"}
_FEWEST_ROWS_OF_IMAGES = 0.05
"""A table with fewer rows than this fraction of the images is a note, or a list of the classes."""


def require_explained(listing: Listing, keys: Keys, tables: Sequence[ImageTable]) -> None:
    """Raises an AmbiguousLayoutError if `keys` leave a twin of each image, or a table, unaccounted for.

    `tables` are those that name images. They have been weighed already.
    """
    patterns = keys.get("splits.train", [])
    if not isinstance(patterns, list):  # A table names the images to use.
        patterns = []
    as_guessed = {key: value for key, value in keys.items() if key.startswith("splits.")} if patterns else {}
    as_guessed = as_guessed or {"columns.split": keys.get("columns.split", "")}
    if patterns:
        _require_no_twins(listing, keys, as_guessed)

    explained = {name for table in tables for name in (table.name, *table.joined)}
    unmatched = [name for name in possible_tables(listing) if name not in explained and _is_long(listing, name)]
    stems = {Path(image).stem for image in listing.images}
    unmatched += [name for name in listing.others if suffix_of(name) in UNREAD_TABLES and Path(name).stem not in stems]
    are_in_file_names = any(CLASS in pattern.rpartition("/")[2] for pattern in patterns)
    has_splits = any(keys.get(key) for key in ("columns.split", "splits.val", "splits.test"))
    of_splits = [name for name in unmatched if split_in(Path(name).stem) or _SPLIT_WORDS & {*words_in(Path(name).stem)}]
    if unmatched and are_in_file_names:
        question = f"{some_of(unmatched)} in {listing.root} may hold the labels, but cannot be matched to the images."
        advice = "The file names give the classes. Otherwise, save a table with the images' names and labels"
    elif of_splits and not has_splits:
        question = f"{some_of(of_splits)} in {listing.root} may give the splits, but cannot be matched to the images."
        advice = "hpo cuts its own splits. Otherwise, save a table with the images' names and splits"
    else:
        return
    raise AmbiguousLayoutError(question, [Reading(advice, as_guessed)])


def unused_split_warnings(file: Path, keys: Keys) -> list[str]:
    """For a table that was named on its own, and has no splits: warns of a file beside it that is named for some."""
    names = [each.name for each in sorted(file.parent.glob("[!.]*")) if each != file]
    tables = [name for name in possible_tables(Listing(file.parent, others=names)) if name not in keys["join"]]
    unused = [name for name in tables if _SPLIT_WORDS & {*words_in(Path(name).stem)}]
    if not unused or "columns.split" in keys:
        return []
    return [
        f"{some_of(unused)} beside {file} may give the splits, but cannot be matched to its rows, so hpo cuts its "
        "own. To keep them, give both tables a column of the images' names or ids."
    ]


def _require_no_twins(listing: Listing, keys: Keys, as_guessed: Keys) -> None:
    excluded = keys.get("exclude", [])
    # Folders of one name in several others are weighed as possible classes.
    twins = [each for each in twin_patterns(listing.without(excluded)) if each.startswith("**/*.")]
    if len(twins) < 2:
        return
    readings = [
        Reading(f"Only {kept.removeprefix('**/')}", {"exclude": [*excluded, *(each for each in twins if each != kept)]})
        for kept in twins
    ]
    question = f"Each image in {listing.root} has a twin of the same name with another extension."
    raise AmbiguousLayoutError(question, [*readings, Reading("All are images to train on", as_guessed)])


def _is_long(listing: Listing, name: str) -> bool:
    with suppress(InputError):
        rows = [line for line in read_text(listing.root / name).splitlines() if any(map(str.isdigit, line))]
        return len(rows) >= max(4, _FEWEST_ROWS_OF_IMAGES * len(listing.images))
    return False
