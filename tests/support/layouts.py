"""Writes tiny datasets in any layout, and reads them as `init` and then `run` would."""

import shlex
import zlib
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from hpo.datasets.detection.detection import find_layout
from hpo.datasets.detection.readings import AmbiguousLayoutError
from hpo.datasets.opening import open_source
from hpo.datasets.readers.files import list_images
from hpo.vision.starter.images import settings_for_images

KINDS = ("fox", "owl")
ROWS = [(number, KINDS[number % 2]) for number in range(8)]
"""Four images of each kind."""


def write(root, *patterns, masks=(), **texts):
    """Each pattern is filled with every `n` and `kind` of ROWS. Each text is a file's name and its lines."""
    for pattern in (*patterns, *masks):
        for n, kind in ROWS:
            (path := root / pattern.format(n=n, kind=kind)).parent.mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng(zlib.crc32(bytes(path))).integers(0, 256, (12, 12), dtype=np.uint8)
            Image.fromarray(noise // 128 * 255 if pattern in masks else noise).save(path)
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def lines(header, row, rows=ROWS):
    """`row` is a pattern or a function of `n` and `kind`."""
    make = row if callable(row) else row.format
    return "\n".join([*filter(None, [header]), *(make(n=n, kind=kind) for n, kind in rows)]) + "\n"


def read(path, *overrides, known=()):
    """The number of images by split and labels, and the warnings as one text."""
    data, manifest = find_layout(settings_for_images(path, overrides).data, (warned := []).append, known)
    assert list_images(path / data.path, open_source(data, path)) == manifest
    return Counter(f"{entry.split}:{'+'.join(entry.labels)}" for entry in manifest.entries), " ".join(
        warned + manifest.warnings
    )


def each_reading(path):
    """The counts that each offered line of `--set` options leads to."""
    with pytest.raises(AmbiguousLayoutError) as refusal:
        read(path)
    offered = (shlex.split(line) for line in str(refusal.value).splitlines() if line.startswith("    --set"))
    return [read(path, *words[1::2])[0] for words in offered]


def in_splits(*splits, kinds=KINDS, each=4):
    return {f"{split}:{kind}": each for split in splits for kind in kinds}
