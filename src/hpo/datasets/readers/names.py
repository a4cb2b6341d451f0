"""What the words in the name of a folder, a file or a column say about it."""

import re
from functools import lru_cache

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "eval", "evaluation"), "test"),
}
_UNLABELLED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "inference"}
_GENERIC_WORDS = {
    *("image", "images", "img", "imgs", "photo", "photos", "picture", "pictures", "pics", "jpg", "jpeg", "png"),
    *("data", "dataset", "set", "files", "folder", "part", "batch", "fold", "all", "raw", "upload", "uploads"),
}
_JOINED = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_WORDS)})(set|data|images|imgs|list|labels)(?![a-z])")


def words_in(name: str) -> list[str]:
    """The words in lower case, without digits: `seg_train2` and `SegTrain` both give `seg` and `train`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).casefold()
    return re.findall(r"[^\W\d_]+", _JOINED.sub(r"\1 \2", spaced))


@lru_cache(maxsize=4096)
def split_in(name: str) -> str | None:
    """The split that a name or a path mentions, if it mentions just one."""
    splits = {_SPLIT_WORDS[word] for word in words_in(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def is_only_a_split(name: str) -> bool:
    """Whether a name such as `test1` or `Training Images` says nothing else, unlike `test_tube`."""
    return bool(set(words_in(name)) - _GENERIC_WORDS) and not subject_of(name)


def subject_of(name: str) -> frozenset[str]:
    """The words that name neither a split nor files in general: `seg` in `seg_train_images`."""
    return frozenset(words_in(name)).difference(_GENERIC_WORDS, _SPLIT_WORDS, _UNLABELLED_WORDS)


def is_a_part(name: str) -> bool:
    """Whether a name such as `ham10000_images_part_2` is that of one archive of several."""
    words = set(words_in(name))
    return bool(words & {"part", "batch"} and words & {"images", "data"})


def is_generic(name: str) -> bool:
    """Whether a name such as `images_part_2` says only that there are files, and so can hardly be a class."""
    words = set(words_in(name))
    return bool(words) and words <= _GENERIC_WORDS
