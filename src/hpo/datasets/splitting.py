"""Seeded, stratified validation and test splits that keep each group of images, such as a patient's, together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from hpo.core.errors import InputError
from hpo.datasets.arrays import SPLITS, Rows, class_counts, strata_of
from hpo.datasets.image_set import ImageSet
from hpo.datasets.source import Annotations, Source

_KEEP = "To use the images as they are, at the risk of scores that are too high, set data.duplicates to `keep`."


def complete_splits(annotations: Annotations, source: Source, leaking: Rows | None = None) -> dict[str, Rows]:
    """Returns the rows of train, val and test. A split that the dataset lacks is held out from its training rows.

    With `duplicates: group`, a group that the dataset has in several splits stays only in test, or else in val.
    `leaking` numbers the images for that purpose, if their groups are narrower than those by which splits are cut.
    """
    labels, classes, groups = annotations.labels, annotations.classes, annotations.groups
    splits = dict.fromkeys(SPLITS, np.arange(0))
    if source.train_on_all:
        return splits | {"train": np.sort(np.concatenate(list(annotations.splits.values())))}
    splits |= annotations.splits
    available = _training_counts(annotations)
    if groups and source.duplicates == "group":
        splits = _without_leaks(splits, groups if leaking is None else leaking.tolist())
        if not (apart := class_counts(labels[splits["train"]], len(classes))).all():
            raise InputError(
                f"Every training image of class '{classes[apart.argmin()]}' is a copy or another shot of a val or "
                "test image, or is in the group of one, so none is left to train on. Have hpo cut its own splits, by "
                f"putting every image in data.splits.train or by setting data.columns.split to ''. {_KEEP}"
            )
    strata = strata_of(labels)
    quotas = _quotas(splits, strata, len(classes), source)
    for name, quota in quotas.items():
        splits["train"], splits[name] = cut(splits["train"], strata, quota, source.seed, groups)
        held = class_counts(labels[splits[name]], len(classes))
        # A multi-label set often has a few very rare labels. Those get a warning when it is loaded.
        if not (held.any() if source.multi_label else held.all()):
            raise _too_small(classes[held.argmin()], available[held.argmin()], list(quotas), annotations, source)
    return splits


def planned_sizes(annotations: Annotations, source: Source) -> dict[str, int]:
    """About how many images `complete_splits` will give each split, once their copies are known.

    It needs only the labels, so a class that is too small to split is refused before any image is decoded.
    """
    splits = dict.fromkeys(SPLITS, np.arange(0)) | annotations.splits
    sizes = {name: len(rows) for name, rows in splits.items()}
    if source.train_on_all:
        return dict.fromkeys(SPLITS, 0) | {"train": sum(sizes.values())}
    available, strata = _training_counts(annotations), strata_of(annotations.labels)
    quotas = _quotas(splits, strata, len(annotations.classes), source)
    groups = annotations.groups or range(len(strata))
    pairs = {(int(strata[row]), groups[row]) for row in splits["train"].tolist()}
    groups_by_class = Counter(label for label, _ in pairs)
    for label, name in enumerate(annotations.classes):
        if groups_by_class[label] <= len(quotas) and not source.multi_label:
            raise _too_small(name, available[label], list(quotas), annotations, source)
    held_out = {name: sum(quota) for name, quota in quotas.items()}
    return sizes | held_out | {"train": max(1, sizes["train"] - sum(held_out.values()))}


def _training_counts(annotations: Annotations) -> Rows:
    """The images of each class in the dataset's own training split. Raises an InputError if a class has none."""
    classes = annotations.classes
    counts = class_counts(annotations.labels[annotations.splits.get("train", np.arange(0))], len(classes))
    if not counts.all():
        raise InputError(
            f"Class '{classes[counts.argmin()]}' has no training images. "
            f"Add some, or correct its name. The classes found are: {', '.join(classes[:20])}."
        )
    return counts


def _quotas(splits: dict[str, Rows], strata: Rows, classes: int, source: Source) -> dict[str, list[int]]:
    """How many images of each class to hold out, for each split that the dataset lacks."""
    sizes = np.bincount(strata[splits["train"]], minlength=classes)
    return {
        name: np.maximum(1, np.round(sizes * fraction)).astype(int).tolist()
        for name, fraction in {"test": source.test_fraction, "val": source.val_fraction}.items()
        if fraction and not len(splits[name])
    }


def _too_small(name: str, images: int, missing: list[str], annotations: Annotations, source: Source) -> InputError:
    message = (
        f"Class '{name}' is too small to split: it has {images} image(s), and needs {len(missing) + 1}"
        f"{' in different groups' if annotations.groups else ''} for train, {' and '.join(missing)}. "
        "Add images to it, or remove it."
    )
    if annotations.groups and source.duplicates == "group":
        message += f" The copies and shots of one scene are a group. {_KEEP}"
    return InputError(message)


def assign_folds(images: ImageSet, folds: int, seed: int) -> list[Rows]:
    """Deals the training and validation images into folds with about equal shares of each class. Groups stay whole."""
    rows = np.union1d(images.splits["train"], images.splits["val"])
    members: dict[int, list[int]] = defaultdict(list)
    for row in np.random.RandomState(seed).permutation(rows).tolist():
        members[row if images.related is None else int(images.related[row])].append(row)
    strata, dealt = strata_of(images.labels), [list[int]() for _ in range(folds)]
    counts = np.zeros((folds, len(images.classes) + 1), int)
    for group in sorted(members.values(), key=len, reverse=True):
        crowding = counts[:, strata[group]].sum(axis=1)
        fold = min(range(folds), key=lambda fold: (crowding[fold], len(dealt[fold])))
        dealt[fold] += group
        np.add.at(counts[fold], strata[group], 1)
    if (np.count_nonzero(counts, axis=1) < 2).any():
        raise InputError(
            f"The training and validation images are in {len(members):,} groups, too few to give each of {folds} "
            "folds two classes. Use fewer folds."
        )
    return [np.sort(fold) for fold in dealt]


def _without_leaks(splits: dict[str, Rows], groups: Sequence[Hashable]) -> dict[str, Rows]:
    kept, held_out = {}, set[Hashable]()
    for split in reversed(SPLITS):
        kept[split] = np.array([row for row in splits[split].tolist() if groups[row] not in held_out], dtype=np.int64)
        held_out.update(groups[row] for row in kept[split].tolist())
    return {split: kept[split] for split in SPLITS}


def cut(
    rows: Rows, labels: Rows, quotas: list[int], seed: int, groups: Sequence[Hashable] | None = None
) -> tuple[Rows, Rows]:
    """Splits `rows` into (remaining, held out), holding out about `quotas[c]` rows of class c.

    Whole groups are held out, in random order. Every class keeps at least one remaining row.
    """
    members: dict[Hashable, list[int]] = defaultdict(list)
    for row in rows.tolist():
        members[groups[row] if groups else row].append(row)
    group_rows = list(members.values())
    label_of = labels.tolist()
    wanted = list(quotas)
    left = Counter(labels[rows].tolist())
    held: list[int] = []
    # RandomState's stream is frozen across NumPy releases, so a sweep keeps its split after an upgrade.
    for index in np.random.RandomState(seed).permutation(len(group_rows)).tolist():
        if all(wanted[label_of[row]] <= 0 for row in group_rows[index]):
            continue
        counts = Counter(label_of[row] for row in group_rows[index])
        still_wanted = sum(count for label, count in counts.items() if wanted[label] > 0)
        adds_new_class = any(wanted[label] == quotas[label] for label in counts)
        is_mostly_wanted = 2 * still_wanted > counts.total()
        empties_a_class = any(left[label] <= count for label, count in counts.items())
        if (adds_new_class or is_mostly_wanted) and not empties_a_class:
            held += group_rows[index]
            for label, count in counts.items():
                wanted[label] -= count
                left[label] -= count
    return np.setdiff1d(rows, held), np.array(sorted(held), dtype=np.int64)
