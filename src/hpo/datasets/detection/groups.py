"""Works out `data.groups`: the part of the images' paths that names a patient, a video or a scene."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hpo.datasets.detection.readings import Reading, some_of
from hpo.datasets.duplicates import source_in_name
from hpo.datasets.manifest import ManifestEntry
from hpo.datasets.readers.listing import GROUP, compile_pattern, escape
from hpo.datasets.readers.tables import GROUP_WORDS

_WORDS = "|".join((*GROUP_WORDS, "sub", "subj", "pat", "pt", "p"))
_NAMED_GROUP = re.compile(rf"(?<![^\W_])((?:{_WORDS})(?:[-_ ]?id)?[-_ ]?)\d[^\W_]*([-_ .]?)", re.IGNORECASE)
"""Such as `patient_07` or `P12`. It captures the word before the id, and the sign after it."""
_FEWEST_GROUPS = 3
"""In each class: one for each split."""
_SAMPLED_PATHS, _MATCHED_FRACTION = 20, 0.9


@dataclass(frozen=True)
class GroupsInPaths:
    pattern: str
    is_named: bool
    """Whether a word such as `patient` marks the groups."""
    doubtful_names: Sequence[str]
    """The names that occur in several of the dataset's own splits, if no word marks them as groups.
    The folder `07` may be numbered anew in each split, so such a pattern is only pointed out."""

    def advice(self) -> str:
        """It quotes the user's paths, so it is for the terminal only."""
        found = "The paths seem to name groups. If they do,"
        if self.doubtful_names:
            found = (
                f"The paths in several splits have the same names in them: {some_of(self.doubtful_names)}. If those "
                "are patients, videos or the like, the splits leak. Then"
            )
        return f"{found} start a sweep with {Reading('', {'groups': self.pattern}).as_options()}"


def find_groups_in_paths(entries: Sequence[ManifestEntry]) -> GroupsInPaths | None:
    """Finds a pattern that divides most images into groups, with several in each and several groups in a class."""
    sample = [entry.path for entry in entries[:: 1 + len(entries) // _SAMPLED_PATHS]]
    for pattern, is_named in dict.fromkeys(_candidates(sample)):
        matches = map(compile_pattern(pattern).fullmatch, (entry.path for entry in entries))
        members = [(match["group"], entry) for match, entry in zip(matches, entries, strict=True) if match]
        if len(members) < _MATCHED_FRACTION * len(entries) or not _look_like_groups(members):
            continue
        splits = Counter(group for group, _ in {(group, entry.split) for group, entry in members})
        shared = [group for group, count in splits.items() if count > 1]
        return GroupsInPaths(pattern, is_named, [] if is_named else shared)
    return None


def named_patterns(path: str) -> list[str]:
    """The patterns of the groups that a word such as `patient` marks in one path."""
    return [pattern for pattern, is_named in _candidates([path]) if is_named]


def _candidates(paths: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Patterns, the widest groups first, each with whether a word such as `patient` marks it."""
    for path in paths:
        *folders, name = path.split("/")
        for depth, folder in enumerate(folders):
            if _NAMED_GROUP.match(folder):
                yield f"{'*/' * depth}{GROUP}/**", True
        if found := _NAMED_GROUP.search(name):
            before = f"*{escape(name[found.start() - 1])}" if found.start() else ""
            yield f"**/{before}{escape(found[1])}{GROUP}{found[2]}*", True
    for path in paths:
        for depth, folder in enumerate(path.split("/")[:-1]):
            if re.search(r"\d", folder):
                yield f"{'*/' * depth}{GROUP}/**", False
    names = [path.rpartition("/")[2] for path in paths if source_in_name(path) is None]
    common = re.sub(r"[^-_ ]*$", "", os.path.commonprefix(names))  # noqa: RUF071  These are not paths.
    for name in names:
        if found := re.match(r"[^-_ ]*\d[^-_ ]*([-_ ])", name.removeprefix(common)):
            yield f"**/{escape(common)}{GROUP}{found[1]}*", False


def _look_like_groups(members: Sequence[tuple[str, ManifestEntry]]) -> bool:
    sizes = Counter((group, entry.labels) for group, entry in members)
    groups_by_class = defaultdict(set)
    for group, labels in sizes:
        for label in labels:
            groups_by_class[label].add(group)
    in_company = sum(size for size in sizes.values() if size > 1)
    have_digits = all(re.search(r"\d", group) for group, _ in sizes)
    fewest = min(map(len, groups_by_class.values()), default=0)
    return have_digits and 2 * in_company > len(members) and fewest >= _FEWEST_GROUPS
