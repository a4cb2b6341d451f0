"""Works out `data.splits` from the names of folders and files."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hpo.datasets.detection.readings import AmbiguousLayoutError, Keys, Reading, some_of
from hpo.datasets.manifest import SPLIT_NAMES, clean
from hpo.datasets.readers.folders import CLASS_FOLDERS
from hpo.datasets.readers.listing import CLASS, Listing, compile_pattern, escape
from hpo.datasets.readers.names import is_a_part, is_generic, is_only_a_split, split_in, subject_of

_FILE_NAMES = (
    *(f"{CLASS}{between}<number>.*" for between in "._- "),
    f"{CLASS} (<number>).*",
    f"{CLASS}<number>.*",
    *(f"<number>{between}{CLASS}.*" for between in "_-."),
)
_LOOSE_FILE_NAMES = (*(f"{CLASS}{between}*.*" for between in "_-. "), f"*_{CLASS}.*")
"""These would also fit names that begin with a date or a patient's number."""
_CAMERA_PREFIXES = {"dsc", "dscn", "dscf", "dcim", "pxl", "mvimg", "gopr", "p", "frame", "screenshot", "scan"}
_MATCHED_FRACTION, _FEWEST_PER_CLASS, _SAMPLED_NAMES = 0.95, 3, 3_000


@dataclass
class _Folder:
    """A folder that has images in it or below it."""

    pattern: str
    """Its path as the beginning of a pattern: empty for the root, and else ending in a slash."""
    files: list[str] = field(default_factory=list)
    children: dict[str, "_Folder"] = field(default_factory=dict)

    @cached_property
    def images(self) -> int:
        return len(self.files) + sum(child.images for child in self.children.values())

    @property
    def is_nested(self) -> bool:
        """Whether most of its images are in its subfolders."""
        return 2 * len(self.files) < self.images


@dataclass(frozen=True)
class _Classes:
    """One way to read the classes of the images under a folder."""

    pattern: str
    names: frozenset[str]
    images: int
    is_certain: bool = True
    exclude: tuple[str, ...] = ()

    def reading(self, split: str = "train") -> Reading:
        keys: Keys = {f"splits.{split}": [self.pattern]} | ({"exclude": list(self.exclude)} if self.exclude else {})
        return Reading(f"{self.images:,} images in {len(self.names):,} classes: {some_of(self.names)}", keys)


def find_folder_keys(listing: Listing, given: Mapping[str, Sequence[str]], known: Collection[str]) -> Keys | None:
    """The keys that read the classes from the images' paths. None if the paths hold no classes.

    Args:
        given: The patterns that the user has chosen, by split. Only a reading that has them is returned.
        known: The classes of a trained model. With them, one class or a set with no training split will do.
    """
    keys = _Finder(listing, given, _folded(known)).keys(_tree(listing.images))
    has_given = keys and all(keys.get(f"splits.{split}") == list(patterns) for split, patterns in given.items())
    return keys if has_given else None


class _Finder:
    def __init__(self, listing: Listing, given: Mapping[str, Sequence[str]], known: frozenset[str]) -> None:
        self._root, self._given, self._known = listing.root, given, known
        self._has_masks = any(listing.excluded.values())

    def keys(self, top: _Folder) -> Keys | None:
        by_splits = self._split_folders(top)
        if by_splits is not None:
            return by_splits
        if by_splits := self._splits_inside_classes(top):
            return by_splits
        if not self._known & _folded(top.children) and (inner := self._inner_datasets(top)):
            if len(inner) > 1 and not self._given:
                readings = [Reading(f"The images in {name}", keys) for name, keys in inner.items()]
                raise AmbiguousLayoutError(f"{self._root} holds several datasets.", readings)
            return inner.popitem()[1]
        if (classes := self._choose(self._classes(top, self._known), "train")) is None:
            return None
        keys = classes.reading().keys
        # A `test` folder beside the classes has been excluded so far. It may have labels of its own.
        for name, child in top.children.items():
            split, whole = split_in(name), f"{child.pattern}**"
            if whole not in classes.exclude or split not in ("val", "test"):
                continue
            if found := self._choose(self._classes(child, _folded(classes.names)), split):
                keys["exclude"].remove(whole)
                keys[f"splits.{split}"] = [found.pattern]
        return keys

    def _split_folders(self, top: _Folder) -> Keys | None:
        """The keys of folders such as `seg_train` and `seg_test`. Empty if there are such, but with no classes."""
        folders: dict[str | None, dict[str, _Folder]] = defaultdict(dict)
        for name, child in top.children.items():
            if clean(name).casefold() not in self._known:
                folders[split_in(name)][name] = child
        others = [name for name in folders.pop(None, ()) if not (is_generic(name) or is_only_a_split(name))]
        if not (folders if self._known and not self._known & _folded(top.children) else "train" in folders):
            return None
        named = {name: child for each in folders.values() for name, child in each.items()}
        subjects = set(map(subject_of, named))
        if len(subjects) == len(named) > 1 and all(subjects) and not any(child.is_nested for child in named.values()):
            return None  # As with the classes `train_station` and `test_tube`.

        keys: Keys = {}
        expected = self._known
        for split in ("train", "val", "test"):
            # In the folder of a class called `train`, file names may differ by more than their numbers too.
            candidates = {name: each for name, each in folders[split].items() if each.is_nested or len(others) < 2}
            found = self._classes_of_split(split, candidates, expected)
            if found:
                keys[f"splits.{split}"] = [each.pattern for each in found]
                keys["exclude"] = [*keys.get("exclude", ()), *(each for classes in found for each in classes.exclude)]
                expected = expected or _folded(name for classes in found for name in classes.names)
            elif split == "train" and not self._known:
                are_splits = not others and (len(top.children) == 1 or any(folders[each] for each in ("val", "test")))
                return {} if are_splits else None
        if len(others) > 1 and len(named) == 1 and not self._known:  # As with `train/steam` beside `bus` and `car`.
            as_a_class = _Classes(top.pattern + CLASS_FOLDERS, frozenset(top.children), top.images)
            inside = self._classes(next(iter(named.values())), frozenset())
            return None if self._choose([as_a_class, *inside], "train") is as_a_class else keys
        return keys

    def _classes_of_split(self, split: str, folders: dict[str, _Folder], expected: frozenset[str]) -> list[_Classes]:
        found = {name: self._choose(self._classes(folder, expected), split) for name, folder in folders.items()}
        labelled = {name: classes for name, classes in found.items() if classes}
        if split in self._given:
            return list(labelled.values())
        if usual := [classes for name, classes in labelled.items() if clean(name).lower() in SPLIT_NAMES]:
            return usual
        if len(labelled) > 1:
            readings = [Reading(f"Only {name}", classes.reading(split).keys) for name, classes in labelled.items()]
            everything = Reading("All of them", {f"splits.{split}": [each.pattern for each in labelled.values()]})
            raise AmbiguousLayoutError(f"{self._root} has several {split} folders.", [*readings, everything])
        return list(labelled.values())

    def _splits_inside_classes(self, top: _Folder) -> Keys:
        """The keys of `oak/train` and `oak/test`."""
        inner = [{name: split_in(name) for name in child.children} for child in top.children.values()]
        has_classes_inside = any(
            len(folder.children) > 1 for child in top.children.values() for folder in child.children.values()
        )
        if len(inner) < 2 or has_classes_inside or not all("train" in splits.values() for splits in inner):
            return {}
        patterns: Keys = defaultdict(list)
        for name, split in sorted({pair for splits in inner for pair in splits.items() if pair[1]}):
            patterns[f"splits.{split}"].append(f"{top.pattern}{CLASS}/{escape(name)}/**")
        return dict(patterns)

    def _inner_datasets(self, top: _Folder) -> dict[str, Keys]:
        """The subfolders that hold a whole dataset: the only one that there is, or those that have splits."""
        if len(top.children) == 1 and top.is_nested:
            ((name, child),) = top.children.items()
            keys = self.keys(child) if child.is_nested or is_generic(name) or not self._known else None
            return {name: keys} if keys else {}
        with_splits = (
            (name, self._split_folders(child))
            for name, child in top.children.items()
            if any(each.is_nested and split_in(inner) == "train" for inner, each in child.children.items())
        )
        return {name: keys for name, keys in with_splits if keys}

    def _choose(self, found: Sequence[_Classes], split: str) -> _Classes | None:
        if split in self._given:
            return next((each for each in found if each.pattern in self._given[split]), None)
        if len(found) > 1 or (found and not found[0].is_certain):
            question = f"The names in {self._root} do not settle what the classes are."
            raise AmbiguousLayoutError(question, [each.reading(split) for each in found])
        return next(iter(found), None)

    def _classes(self, folder: _Folder, expected: frozenset[str]) -> list[_Classes]:
        """The plausible readings of one split's images. `expected` are the classes that others have shown."""
        if not folder.is_nested:
            return self._in_file_names(folder, expected)
        children = folder.children
        if all(map(is_only_a_split, children)) and len(children) > 1 and not expected & _folded(children):
            return []
        no_classes = {
            name for name in children if clean(name).casefold() not in expected and _is_no_class(name, folder)
        }
        classes = {name: child for name, child in children.items() if name not in no_classes}
        exclude = tuple(f"{children[name].pattern}**" for name in sorted(no_classes))
        images = sum(child.images for child in classes.values())
        is_certain = bool(expected) or not _folded(classes) & {"images", "imgs"}
        here = _Classes(folder.pattern + CLASS_FOLDERS, frozenset(classes), images, is_certain, exclude)
        lowest = _lowest_folders(folder, classes, exclude)
        if lowest and len(expected & _folded(lowest[0].names)) > len(expected & _folded(classes)):
            return lowest
        if expected & _folded(classes):
            return [here]
        if len(classes) < 2:
            inside = (
                classes if len(children) == 1 else {name: children[name] for name in no_classes if is_generic(name)}
            )
            return self._classes_in_parts(folder, inside or children, expected)
        if all(child.is_nested for child in classes.values()):
            inner = [{name for name in child.children if not is_generic(name)} for child in classes.values()]
            together = _Classes(f"{folder.pattern}*/{CLASS_FOLDERS}", frozenset().union(*inner), images, True, exclude)
            pairs = frozenset(f"{name}/{each}" for name, child in classes.items() for each in child.children)
            with_parents = _Classes(f"{folder.pattern}{CLASS}/{CLASS_FOLDERS}", pairs, images, True, exclude)
            if expected & _folded(together.names):
                return [together]
            if expected & _folded(pairs):
                return [with_parents]
            if len(set.intersection(*inner)) > 1:
                alone = (_Classes(c.pattern + CLASS_FOLDERS, frozenset(c.children), c.images) for c in classes.values())
                return [here, together, with_parents, *lowest, *alone]
            # Folders inside a class that have numbers in their names are patients, dates or videos.
            if len(together.names) > len(classes) and not any(map(_has_digits, together.names)):
                return [here, together, *lowest]
        # A few pictures for a web page beside the folder that holds the class folders.
        largest = max(classes.values(), key=lambda child: child.images)
        if largest.is_nested and len(largest.children) > 1 and largest.images > 0.9 * folder.images:
            return [here, *self._classes(largest, expected)]
        if lowest and not expected:
            return [here, *lowest]
        return [] if expected and all(name.isdigit() for name in classes) else [here]

    def _classes_in_parts(self, folder: _Folder, parts: dict[str, _Folder], expected: frozenset[str]) -> list[_Classes]:
        """The classes inside folders that are none themselves, such as `part_1` and `part_2`."""
        if len(parts) == 1:
            return self._classes(next(iter(parts.values())), expected)
        merged = _Folder(f"{folder.pattern}*/")
        for part in parts.values():
            _merge(part, merged)
        return self._classes(merged, expected)

    def _in_file_names(self, folder: _Folder, expected: frozenset[str]) -> list[_Classes]:
        sample = folder.files[:: 1 + len(folder.files) // _SAMPLED_NAMES]
        if all(name.partition(".")[0].isdigit() and name.count(".") == 1 for name in sample):
            return []
        for template in (*_FILE_NAMES, *_LOOSE_FILE_NAMES):
            counts = Counter(found["class"] for found in map(compile_pattern(template).fullmatch, sample) if found)
            names = _folded(counts)
            if counts.total() < _MATCHED_FRACTION * len(sample) or not counts:
                continue
            if expected:
                if 2 * len(names & expected) > len(names) and template in _FILE_NAMES:
                    return [_Classes(folder.pattern + template, frozenset(counts), len(folder.files))]
            elif 1 < len(counts) <= counts.total() / _FEWEST_PER_CLASS and not any(map(_is_a_usual_prefix, names)):
                is_certain = template in _FILE_NAMES and not (self._has_masks or any(map(_has_digits, names)))
                return [_Classes(folder.pattern + template, frozenset(counts), len(folder.files), is_certain)]
        return []


def _lowest_folders(top: _Folder, classes: Mapping[str, _Folder], exclude: tuple[str, ...]) -> list[_Classes]:
    """The reading by the folders that images are directly in, if those lie at uneven depths and may be classes."""
    lowest: list[tuple[str, int, int]] = []
    waiting = [(name, child, 1) for name, child in classes.items()]
    for name, folder, depth in waiting:
        if folder.is_nested and not all(map(is_generic, folder.children)):
            waiting += [(inner, child, depth + 1) for inner, child in folder.children.items()]
        else:
            lowest.append((name, len(folder.files), depth))
    inner_names = [name for name, _, depth in lowest if depth > 1]
    are_no_classes = any(_has_digits(name) or is_generic(name) or split_in(name) for name in inner_names)
    if len({depth for *_, depth in lowest}) < 2 or are_no_classes:
        return []
    names, images = frozenset(name for name, *_ in lowest), sum(files for _, files, _ in lowest)
    return [_Classes(f"{top.pattern}**/{CLASS}/*", names, images, True, exclude)]


def _is_no_class(name: str, parent: _Folder) -> bool:
    inside, siblings = parent.children[name].children.keys(), parent.children
    is_a_copy_of_the_rest = len(inside & siblings.keys()) > max(1, len(siblings) / 2)
    is_a_split = is_only_a_split(name) and split_in(name) != "train" and len(siblings) > 2
    if is_a_copy_of_the_rest or is_a_split or is_a_part(name):
        return True
    if not is_generic(name):
        return False
    # `photo` may be a class or a domain beside `drawing`, but `images` beside `images_2` is neither.
    is_unlike_the_rest = not any(inside & each.children.keys() for other, each in siblings.items() if other != name)
    return all(map(is_generic, siblings)) or (len(inside) > 1 and is_unlike_the_rest)


def _has_digits(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_a_usual_prefix(name: str) -> bool:
    return bool(is_generic(name) or split_in(name)) or name.strip("_- ") in _CAMERA_PREFIXES


def _tree(images: Iterable[str]) -> _Folder:
    top = _Folder("")
    for image in images:
        folder, (*names, file) = top, image.split("/")
        for name in names:
            folder = folder.children.get(name) or folder.children.setdefault(name, _child_of(folder, name))
        folder.files.append(file)
    return top


def _child_of(folder: _Folder, name: str) -> _Folder:
    return _Folder(f"{folder.pattern}{escape(name)}/")


def _merge(source: _Folder, target: _Folder) -> None:
    target.files += source.files
    for name, child in source.children.items():
        _merge(child, target.children.setdefault(name, _child_of(target, name)))


def _folded(names: Iterable[str]) -> frozenset[str]:
    return frozenset(clean(name).casefold() for name in names)
