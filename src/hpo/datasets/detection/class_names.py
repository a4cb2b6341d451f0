"""Works out `data.class_names`: which labels are spellings of one class, and which stand for no label at all."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from hpo.datasets.manifest import ManifestEntry, spelling_key


def find_class_names(entries: Sequence[ManifestEntry], known_classes: Collection[str]) -> dict[str, str]:
    """The class of each label that is not its own. An empty name marks a placeholder.

    Of several spellings, the one with the most training images names the class.
    """
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (split, labels), images in Counter((entry.split, entry.labels) for entry in entries).items():
        counts[split].update(dict.fromkeys(labels, images))
    trained = counts.pop("train", Counter())
    spellings: dict[str, list[str]] = defaultdict(list)
    for label in sorted(set(trained).union(*counts.values()), key=lambda label: (-trained[label], label)):
        spellings[spelling_key(label)].append(label)

    names: dict[str, str] = {}
    for key, (usual, *others) in spellings.items():
        are_letters = len(key) == 1 and key.isalpha()  # In a set of characters, `a` and `A` are two classes.
        names |= {
            label: usual for label in others if label not in known_classes and not (are_letters and trained[label])
        }
    real = set(map(spelling_key, (*trained, *known_classes)))
    for first, *others in counts.values():
        # A competition gives all its test images one label that is no class, such as -1 or `unknown`.
        if trained and not others and spelling_key(first) not in real:
            names[first] = ""
    return names
