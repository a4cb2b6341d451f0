"""Says where each image of a dataset ended up, and what its copies, shots and groups mean for the scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpo.datasets.arrays import SPLITS, Labels, Rows
from hpo.datasets.manifest import Manifest, user_path
from hpo.datasets.split_record import SplitRecord

_LISTED = "To list them, check the sweep file with --csv."
_COMMON_SHARE = 0.25
_IN_LEAVE_OUT = "in data.leave_out"


@dataclass(frozen=True)
class Inventory:
    """All that the driver knows of a dataset's single images. Workers need none of it."""

    name: str
    record: SplitRecord
    related: Rows
    """A number for each image, which it shares with all that stay in its split where hpo cuts one."""
    leaking: Rows
    """Likewise for those of them that would flatter its score, and are left out if the dataset has them elsewhere."""
    manifest: Manifest | None
    """The files of the rows, and those that were never decoded. A built-in set has none."""
    listed: Rows
    """The rows that `data.leave_out` lists."""

    def paths(self) -> list[str]:
        """Each row's file. An image of a built-in set is named for its position."""
        return self.manifest.paths() if self.manifest else [f"{self.name}/{row}" for row in range(len(self.related))]

    def with_paths(self, records: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Adds to each record the `path` of its `row`, and as `name` the part of that within the images' folder."""
        paths, root = self.paths(), f"{user_path(self.manifest.root)}/" if self.manifest else ""
        return [{**each, "path": paths[each["row"]], "name": paths[each["row"]].removeprefix(root)} for each in records]

    def rows(self, label_of: Callable[[int], str]) -> Iterator[dict[str, str]]:
        """The rows of `check --csv`."""
        manifest, splits = self.manifest, self._splits_and_reasons()
        paths = self.paths()
        groups = [entry.group for entry in manifest.entries] if manifest else [None] * len(splits)
        # Copies and shots with no group of their own are named for the group of one of them, or else for the first.
        names = dict(zip(self.related[::-1].tolist(), paths[::-1], strict=True))
        names |= {number: group for number, group in zip(self.related.tolist(), groups, strict=True) if group}
        sizes = np.bincount(self.related)
        for row, (path, split, group, number) in enumerate(zip(paths, splits, groups, self.related, strict=True)):
            group = group or (names[number] if sizes[number] > 1 else "")
            yield {"path": path, "label": label_of(row), "split": split, "group": group}
        if manifest:
            for path, reason in sorted(manifest.left_out.items()):
                yield {"path": user_path(manifest.root / path), "label": "", "split": reason, "group": ""}

    def warnings(self, labels: Labels) -> Iterator[str]:
        """Says what may flatter the scores, and counts the images that were kept together or left out against that."""
        yield from self._about_copies_and_shots()
        copies = self.record.copies
        reasons, counts = np.unique(self._splits_and_reasons(), return_counts=True)
        by_reason = zip(reasons, counts, strict=True)
        left_out = [f"{count:,} as a {why}" for why, count in by_reason if why not in (*SPLITS, _IN_LEAVE_OUT)]
        if left_out:
            yield f"Images are left out, so that they cannot flatter the scores: {', '.join(left_out)}."

        if len(self.listed):
            yield (
                f"data.leave_out leaves {len(self.listed):,} image(s) out of every split. If they were merely hard, "
                "the scores are too high."
            )

        copies, labels = np.delete(copies, self.listed), np.delete(labels, self.listed, axis=0)
        labelled_copies = np.unique(np.column_stack([copies, labels]), axis=0)[:, 0].astype(np.int64)
        is_in_conflict = np.bincount(labelled_copies) > 1
        if is_in_conflict.any():
            yield (
                f"The copies of {np.count_nonzero(is_in_conflict):,} picture(s) carry different labels, in "
                f"{np.count_nonzero(is_in_conflict[copies]):,} files. No model can get all of those right."
            )

    def _about_copies_and_shots(self) -> Iterator[str]:
        record, leaks = self.record, []
        for split, rivals in {"test": ("train", "val"), "val": ("train",)}.items():
            rows, seen = record.splits[split], np.concatenate([record.splits[rival] for rival in rivals])
            if leaked := np.count_nonzero(np.isin(self.leaking[rows], self.leaking[seen])):
                leaks.append(f"{leaked:,} of the {len(rows):,} {split} images")
        shots_by_related_set = np.unique(np.column_stack([record.shots, self.related]), axis=0)[:, 0]
        parted = np.count_nonzero(np.bincount(shots_by_related_set)[record.shots] > 1)
        alike = replace(record.keys, groups=np.zeros_like(record.keys.groups)).leaking(record.copies, record.shots)
        in_company = np.count_nonzero(np.bincount(alike)[alike] > 1)
        if leaks:
            yield (
                f"The scores are too high: {' and '.join(leaks)} have a copy, another shot or an image of their group "
                "among those that trained or chose the model. A new sweep with `data.duplicates: group` keeps them "
                "apart."
            )
        elif parted:
            yield (
                f"{parted:,} images look like shots of scenes that other groups show too, and the splits follow the "
                "groups. If those are exposures, cameras or the like, the scores are too high: then set `groups: []`."
            )
        elif in_company:
            yield f"{in_company:,} images have copies or other shots, which are kept to one split. {_LISTED}"
        has_other_shots = np.bincount(record.shots)[record.shots] > np.bincount(record.copies)[record.copies]
        if has_other_shots.mean() > _COMMON_SHARE and not record.keys.groups.any():
            yield (
                "Where other shots are this common, the search misses some, above all among images that look alike. "
                "Those flatter the scores. If you know which images belong together, name them in data.groups."
            )
        if record.too_alike:
            yield (
                f"{record.too_alike:,} images look like shots of one scene, and are too much of their class to be "
                "kept to one split. If they show the same object, as the frames of one video do, the scores are too "
                "high. If a fixed camera saw different objects, they stand."
            )
        if record.unchecked:
            yield (
                "The splits could not be checked for other shots of one scene, such as crops, exposures or "
                f"neighbouring frames, since {record.unchecked}. Any that they share flatter the scores."
            )

    def _splits_and_reasons(self) -> list[str]:
        """Each row's split or, if it was left out, the reason."""
        copies, shots, splits = self.record.copies, self.record.shots, self.record.splits
        found = np.empty(len(copies), object)
        for split in ("val", "test"):
            leaks = np.isin(self.leaking, self.leaking[splits[split]])
            found[leaks] = f"member of a {split} group"
            found[leaks & np.isin(shots, shots[splits[split]])] = f"second shot of a {split} image"
            found[np.isin(copies, copies[splits[split]])] = f"copy of a {split} image"
        for split, rows in splits.items():
            found[rows] = split
        found[self.listed] = _IN_LEAVE_OUT
        return list(found)
