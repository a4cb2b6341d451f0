"""Seeded, stratified cuts that keep groups whole."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from hpo.core.errors import InputError
from hpo.vision.data.image_set import Rows
from hpo.vision.data.source import Annotations, Source


def complete_splits(annotations: Annotations, source: Source) -> dict[str, Rows]:
    """Cuts the splits that did not come with the images out of the training rows."""
    given, labels, classes, groups = annotations.splits, annotations.labels, annotations.classes, annotations.groups
    fractions = {"test": source.test_fraction, "val": source.val_fraction}
    splits = {name: rows for name, rows in given.items() if len(rows)}
    available = np.bincount(labels[given["train"]], minlength=len(classes))
    if not available.all():
        raise InputError(
            f"Class '{classes[available.argmin()]}' has no training images. "
            f"Add some, or correct its name. The classes found are: {', '.join(classes[:20])}."
        )
    missing = [name for name in fractions if name not in splits]
    for name in missing:
        quotas = np.maximum(1, np.round(available * fractions[name])).astype(int).tolist()
        splits["train"], splits[name] = cut(splits["train"], labels, quotas, source.seed, groups)
        held = np.bincount(labels[splits[name]], minlength=len(classes))
        if not held.all():
            label = held.argmin()
            raise InputError(
                f"Class '{classes[label]}' is too small to split: it has {available[label]} image(s), and needs "
                f"{len(missing) + 1}{' in different groups' if groups else ''} for train, {' and '.join(missing)}. "
                "Add images to it, or remove it."
            )
    return splits


def cut(
    rows: Rows, labels: Rows, quotas: list[int], seed: int, groups: Sequence[Hashable] | None = None
) -> tuple[Rows, Rows]:
    """Returns (rest, held), holding about `quotas[c]` rows of class c but never its last one."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for row in rows.tolist():
        members[groups[row] if groups else row].append(row)
    units, label_of = list(members.values()), labels.tolist()
    wanted, left = list(quotas), Counter(labels[rows].tolist())
    held: list[int] = []
    # RandomState's stream is frozen across NumPy releases, so a sweep keeps its split after an upgrade.
    for index in np.random.RandomState(seed).permutation(len(units)):
        counts = Counter(label_of[row] for row in units[index])
        still_wanted = sum(count for label, count in counts.items() if wanted[label] > 0)
        brings_a_class = any(wanted[label] == quotas[label] for label in counts)
        if (brings_a_class or 2 * still_wanted > counts.total()) and all(left[c] > n for c, n in counts.items()):
            held += units[index]
            for label, count in counts.items():
                wanted[label] -= count
                left[label] -= count
    return np.setdiff1d(rows, held), np.array(sorted(held), dtype=np.int64)
