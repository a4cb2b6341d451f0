"""Seeded, stratified validation and test splits that keep each group of images, such as a patient's, together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from hpo.core.errors import InputError
from hpo.datasets.image_set import SPLITS, ImageSet, Rows, class_counts, strata_of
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
    fractions = {"test": source.test_fraction, "val": source.val_fraction}
    available = class_counts(labels[splits["train"]], len(classes))
    if not available.all():
        raise InputError(
            f"Class '{classes[available.argmin()]}' has no training images. "
            f"Add some, or correct its name. The classes found are: {', '.join(classes[:20])}."
        )
    if groups and source.duplicates == "group":
        splits = _without_leaks(splits, groups if leaking is None else leaking.tolist())
        if not (apart := class_counts(labels[splits["train"]], len(classes))).all():
            raise InputError(
                f"Every training image of class '{classes[apart.argmin()]}' is a copy or another shot of a val or "
                "test image, or is in the group of one, so none is left to train on. Have hpo cut its own splits, by "
                f"putting every image in data.splits.train or by setting data.columns.split to ''. {_KEEP}"
            )
    missing = [name for name, fraction in fractions.items() if fraction and not len(splits[name])]
    strata = strata_of(labels)
    sizes = np.bincount(strata[splits["train"]], minlength=len(classes))
    for name in missing:
        quotas = np.maximum(1, np.round(sizes * fractions[name])).astype(int).tolist()
        splits["train"], splits[name] = cut(splits["train"], strata, quotas, source.seed, groups)
        held = class_counts(labels[splits[name]], len(classes))
        # A multi-label set often has a few very rare labels. Those get a warning when it is loaded.
        if not (held.any() if source.multi_label else held.all()):
            label = held.argmin()
            raise InputError(
                f"Class '{classes[label]}' is too small to split: it has {available[label]} image(s), and needs "
                f"{len(missing) + 1}{' in different groups' if groups else ''} for train, {' and '.join(missing)}. "
                "Add images to it, or remove it."
                + f" The copies and shots of one scene are a group. {_KEEP}"
                * bool(groups and source.duplicates == "group")
            )
    return splits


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
