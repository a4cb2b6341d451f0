"""Works out what a table's columns hold, from their headers and their values."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, permutations
from pathlib import Path

from hpo.core.errors import InputError
from hpo.datasets.arrays import SPLITS
from hpo.datasets.detection.readings import AmbiguousLayoutError, Keys, Reading, some_of
from hpo.datasets.manifest import SPLIT_NAMES, clean
from hpo.datasets.readers.names import is_only_a_split, split_in, subject_of, words_in
from hpo.datasets.readers.tables import (
    FLAGS,
    HEADERS,
    columns_named,
    group_id_column,
    header_key,
    labels_in,
    listed_labels,
)
from hpo.datasets.source import Source

Columns = Mapping[str, Sequence[str]]
"""The cells of each column, by header."""
LABEL_WORDS = {"label", "labels", "class", "classes", "category", "categories", "target", "choice", "choices", "tags"}
_BOOKKEEPING_WORDS = {
    *("fold", "kfold", "width", "height", "annotator", "created", "updated", "completed", "time", "date", "index"),
    *("unlabeled", "unlabelled", "url", "license", "licence", "filesize", "unnamed", "split"),
}
_BOOKKEEPING_FLAGS = ("fold", "kfold", "annotator", "unlabeled", "unlabelled", "annotationscompletedby")
_SPLIT_HEADERS = (*HEADERS["split"], "dataset", "usage", "phase")
_NEVER_IN_NAMES = "|;"
"""Signs that join labels beyond doubt. A comma or a space may be part of a class's name, so the user is asked."""
_MOST_UNLABELLED_FRACTION = 0.1
"""If more rows than this have no 1 in any label's column, having no label is taken to be an answer."""


def find_split_keys(file: Path, columns: Columns, given: Source) -> Keys:
    """The split column and the meaning of its values, if the table has such a column."""
    if (named := given.columns.get("split")) == "":
        return {}
    headers = list(columns)
    usual = [headers[column] for column in columns_named(headers, "split", named)]
    for name in usual if named else dict.fromkeys([*usual, *headers]):
        if name in given.label_columns:
            continue
        if given.split_values and name in usual:
            return {"columns.split": name}
        if split_in(name) == "train" and words_in(name)[0] != "is" and len(_flag_columns(columns)) > 1 and not named:
            continue  # Among other columns of 0 and 1, `train` is a label.
        if values := _split_values(file, name, Counter(filter(None, columns[name])), is_named=bool(named)):
            is_usual = all(columns[name]) and all(SPLIT_NAMES.get(v.lower()) == split for v, split in values.items())
            is_usual &= len(values) == len(set(columns[name]))
            return {"columns.split": name} | ({} if is_usual or given.split_values else _by_split(values))
    return {"columns.split": ""} if usual else {}


def has_splits(columns: Columns) -> bool:
    try:
        return bool(find_split_keys(Path(), columns, Source()).get("columns.split"))
    except AmbiguousLayoutError:  # Its numbers are splits, and the user is going to be asked which.
        return True


def _split_values(file: Path, name: str, counts: Counter[str], *, is_named: bool) -> dict[str, str]:
    """The split of each value. Empty if the column does not hold splits."""
    says_split = is_named or header_key(name) in _SPLIT_HEADERS or "split" in words_in(name)
    by_words = {value: split for value in counts if (split := split_in(value))}
    are_all_splits = len(counts) > 1 and all(map(is_only_a_split, counts)) and "train" in by_words.values()
    if by_words and (says_split or are_all_splits):
        if list(by_words.values()).count("test") > 1 and "val" not in by_words.values():
            # A competition's public test set is the one that entrants chose their models on.
            by_words |= {value: "val" for value in by_words if "public" in words_in(value)}
        return by_words
    flagged = split_in(name) if is_named or subject_of(name) <= {"is", "in", "for", "split"} else None
    if flagged and len(counts) == 2 and all(value.lower() in FLAGS for value in counts):
        no, yes = sorted(counts, key=lambda value: FLAGS[value.lower()])
        if flagged == "train":
            return {yes: "train", no: "test"}
        return {yes: flagged, no: "train"} if counts[yes] <= counts[no] or is_named else {}
    if not (says_split and len(counts) > 1 and all(re.fullmatch(r"-?\d+", value) for value in counts)):
        return {}
    in_header = [split for split in SPLITS if split in map(split_in, words_in(name))]
    numbers, is_by_header = sorted(counts, key=int), len(in_header) == len(counts)
    order = in_header if is_by_header else SPLITS
    largest, *others = (number for number, _ in counts.most_common())
    if is_by_header:
        options = [dict(zip(each, order, strict=True)) for each in permutations((largest, *others))]
    elif len(numbers) <= len(order):
        options = [dict(zip((largest, *rest), order, strict=False)) for rest in permutations(others)]
    else:
        options = [dict.fromkeys(numbers, "train") | {numbers[0]: "val"}]
    readings = [
        Reading(
            ", ".join(f"{number} is {split}" for number, split in option.items()),
            {"columns.split": name} | _by_split(option),
        )
        for option in options
    ]
    question = f"The numbers in the column '{name}' of {file} do not say which split is which."
    raise AmbiguousLayoutError(question, [*readings, Reading("hpo makes its own splits", {"columns.split": ""})])


def _flag_columns(columns: Columns) -> list[str]:
    return [name for name, cells in columns.items() if any(cells) and all(cell.lower() in FLAGS for cell in set(cells))]


def _by_split(values: Mapping[str, str]) -> Keys:
    splits = (split for split in ("train", "val", "test") if split in values.values())
    return {f"split_values.{split}": [value for value in values if values[value] == split] for split in splits}


def find_group_column(columns: Columns) -> str | None:
    headers = list(columns)
    usual = columns_named(headers, "group", None)
    column = usual[0] if len(usual) == 1 else group_id_column(headers)
    return None if column is None else headers[column]


def label_candidates(columns: Columns, known_classes: Collection[str]) -> list[list[str]]:
    """The plausible values of `data.columns.label`. One that lists several headers is one-hot or multi-hot."""
    known = {clean(name).casefold() for name in known_classes}
    counts = {name: Counter(filter(None, cells)) for name, cells in columns.items()}
    # A column of flags called `date` or `scottish_fold` is a label's own.
    flags = [name for name in _flag_columns(columns) if header_key(name) not in _BOOKKEEPING_FLAGS]
    flags = [name for name in flags if subject_of(name) != {"split"}]
    counts = {
        name: each for name, each in counts.items() if name in flags or not {*words_in(name)} & _BOOKKEEPING_WORDS
    }
    if len(hot := [name for name in flags if clean(name).casefold() in known]) > 1:
        return [hot]

    def could_be_labels(name: str) -> bool:
        values = counts[name]
        if known:
            parts = (part for value in values for each in (r"[|;,\"']", r"\s") for part in re.split(each, value))
            return any(clean(text).casefold() in known for text in chain(values, parts))
        if len(values) < 2 or all(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in list(values)[:2]):
            return False
        return len(values) <= max(2, values.total() / 2) or bool(set(words_in(name)) & LABEL_WORDS)

    names = list(filter(could_be_labels, counts))
    hot = [name for name in flags if any(FLAGS[value.lower()] for value in counts[name])]
    hot = [name for name in hot if not all(FLAGS[cell.lower()] for cell in columns[name])]
    if usual := columns_named(names, "label", None):
        if len(usual) == 1:  # A column of names is better than the usual one of their numbers.
            twins = (name for name in names if _without_repeats([names[usual[0]], name], columns) == [name])
            return [[next((name for name in twins if name != names[usual[0]]), names[usual[0]])]]
        names, hot = [names[column] for column in usual], []
    elif worded := [name for name in names if set(words_in(name)) & LABEL_WORDS and (len(hot) < 2 or name not in hot)]:
        names, hot = worded, []
    groups = [hot] if len(hot) > 1 and not known else []
    # Of two such columns that are not each other's opposite, one is often the label and the other a covariate.
    are_all_labels = groups and (len(hot) > 2 or _is_one_hot(hot, columns))
    singles = _without_repeats([name for name in names if not (are_all_labels and name in hot)], columns)
    return [*([name] for name in singles), *groups]


def require_filled_label(file: Path, columns: Columns) -> None:
    """Refuses a table whose column with a label's usual header has no two classes, so that no other stands in."""
    headers = list(columns)
    values = {headers[column]: set(columns[headers[column]]) - {""} for column in columns_named(headers, "label", None)}
    if values and all(len(each) < 2 for each in values.values()):
        name, found = values.popitem()
        fault = f"holds only '{found.pop()}'" if found else "is empty"
        raise InputError(
            f"The column '{name}' of {file} {fault}. Fill in each image's class or, if another column has them, name "
            "that with --set data.columns.label=NAME."
        )


def _ones_by_row(names: Sequence[str], columns: Columns) -> Counter[int]:
    """How many rows have each number of ones in these columns."""
    rows = zip(*(columns[name] for name in names), strict=True)
    return Counter(sum(FLAGS.get(cell.lower(), False) for cell in row) for row in rows)


def _is_one_hot(names: Sequence[str], columns: Columns) -> bool:
    ones = _ones_by_row(names, columns)
    return max(ones) <= 1 and ones[0] <= _MOST_UNLABELLED_FRACTION * ones.total()


def has_unlabelled_rows(label: Sequence[str], columns: Columns) -> bool:
    return _ones_by_row(label, columns)[0] > 0 if len(label) > 1 else not all(columns[label[0]])


def _without_repeats(names: list[str], columns: Columns) -> list[str]:
    """Of columns that divide the images alike, such as a class's number and its name, keeps the one with words."""
    kept: dict[tuple[int, ...], str] = {}
    for name in sorted(names, key=lambda name: all(map(str.isdigit, columns[name]))):
        numbers: dict[str, int] = {}
        kept.setdefault(tuple(numbers.setdefault(cell, len(numbers)) for cell in columns[name]), name)
    return [name for name in names if name in kept.values()]


def describe_labels(label: Sequence[str], columns: Columns) -> str:
    if len(label) > 1:
        return f"A column for each of {len(label):,} labels: {some_of(label)}"
    values = set(filter(None, columns[label[0]]))
    return f"{label[0]}, with {len(values):,} values: {some_of(values)}"


def find_multi_label_keys(file: Path, label: Sequence[str], columns: Columns, given: Source) -> Keys:
    """Whether an image may have several labels, and how a cell separates them."""
    if len(label) > 1:
        return {} if _is_one_hot(label, columns) else {"multi_label": True}
    cells = set(map(clean, filter(None, columns[label[0]])))
    if any(listed_labels(cell) is not None for cell in cells):
        return {"multi_label": True}
    separator = find_separator(cells, label[0])
    if separator is None:
        return {}
    keys: Keys = {"multi_label": True, "label_separator": separator}
    labels = {sign: {each for cell in cells for each in labels_in(cell, sign)} for sign in (separator, *"|;,")}
    # The sign that joins labels leaves the fewest different ones. Another may be part of a label.
    rivals = [sign for sign in labels if sign != separator and len(labels[sign]) <= len(labels[separator])]
    rivals = [sign for sign in rivals if any(sign in cell for cell in cells)]
    if (separator in _NEVER_IN_NAMES or given.multi_label) and not rivals:
        return keys
    readings = [
        Reading(f"Several of {len(labels[sign]):,} labels: {some_of(labels[sign])}", {"label_separator": sign})
        for sign in (*rivals, separator)
    ]
    readings.append(Reading(f"One of {len(cells):,} classes: {some_of(cells)}", {"multi_label": False}))
    raise AmbiguousLayoutError(f"A cell of the column '{label[0]}' in {file} may hold one label or several.", readings)


def find_separator(cells: Collection[str], header: str = "") -> str | None:
    """The sign that may join labels in these distinct cells.

    Joined labels recur in other company, and in varying numbers. The words of `golden retriever` do not.
    """
    for separator in "|;, ":
        parts = [labels_in(cell, separator) for cell in cells]
        joined = [set(each) for each in parts if len(each) > 1]
        if not joined:
            continue
        uses = Counter(label for each in parts for label in set(each))
        alone = {each[0] for each in parts if len(each) == 1}
        recurs, varies = max(uses.values()) > 1, len(set(map(len, parts))) > 1
        if separator in _NEVER_IN_NAMES and (recurs or varies):
            return separator
        if recurs and ({"tag", "tags"} & set(words_in(header)) or (separator == "," and alone)):
            return separator
        if varies and (len(uses) < len(parts) or any(each <= alone for each in joined)):
            return separator
    return None
