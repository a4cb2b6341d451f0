"""A starter sweep for an image folder or a CSV, sized from the files' names and headers."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from hpo.vision.data.manifest import annotate
from hpo.vision.data.own_images import list_images, natural_shape
from hpo.vision.data.source import ProgressCallback, Source
from hpo.vision.data.splitting import complete_splits
from hpo.vision.starter.yaml_lines import comment, setting

_IMBALANCED_FROM = 2
"""The largest class over the smallest."""
_FULL_RESOLUTION_UP_TO = 40
"""Larger images get the stem that shrinks them fourfold, which a CPU needs."""
_IMAGES_PER_TRIAL = 30_000
_IMAGES_PER_MINUTE = 10_000
"""Roughly what one CPU core trains on, in the space below."""


def starter_for_images(path: Path, track: ProgressCallback, warn: Callable[[str], None]) -> str:
    source = Source(path=path)
    manifest = list_images(path, source)
    annotations = annotate(path, manifest.entries)
    training = len(complete_splits(annotations, source)["train"])
    natural_size, channels = natural_shape(manifest.files(), track)
    for warning in manifest.warnings:
        warn(warning)

    size = min(natural_size, 96 if training <= 2_000 else 64)
    epochs = min(30, max(3, round(_IMAGES_PER_TRIAL / training)))
    minutes = 10 * math.ceil(3 * epochs * training / _IMAGES_PER_MINUTE / 10)
    (common, most), *_, (rare, fewest) = Counter(entry.label for entry in manifest.entries).most_common()
    imbalanced = most >= _IMBALANCED_FROM * fewest
    is_small = size <= _FULL_RESOLUTION_UP_TO

    lines = [
        comment(
            f"{len(manifest.entries):,} images in {len(annotations.classes):,} classes, in a first search for a CPU."
        ),
        comment("Save this as sweep.yaml. `hpo check sweep.yaml` shows the plan, and `hpo run sweep.yaml` starts it."),
        "data:",
        # Absolute, since there is no telling where the printed file will be saved.
        setting("  path", str(path.absolute())),
        setting("  image_size", size, f"with a GPU, try {natural_size}" if size < natural_size else ""),
        setting("  channels", channels, "grey" if channels == 1 else "colour"),
        setting("metric", "val_balanced_accuracy", f"'{common}' has {most:,} images, and '{rare}' only {fewest:,}")
        if imbalanced
        else setting("metric", "val_accuracy"),
        setting("budget", {"trials": 12, "time": f"{minutes}m"}, "whichever ends first; raise them to search on"),
        "parameters:",
        setting("  epochs", epochs),
        setting("  batch_size", 16 if training < 500 else 32 if training < 5_000 else 64),
        *[setting("  class_weights", "balanced")] * imbalanced,
        setting("  lr", {"min": 5e-4, "max": 1e-2, "log": True, "start": 3e-3}),
        setting("  weight_decay", {"min": 1e-3, "max": 0.3, "log": True, "start": 0.05}),
        setting("  augmentation", {"values": ["none", "crop", "crop_flip"], "start": "crop"}),
        setting("  model", "resnet"),
        setting("  layers", [1] * (3 if is_small else 4)),
        setting("  layout", "small" if is_small else "imagenet"),
        setting("  width", {"values": [8, 16, 24] if is_small else [16, 24, 32], "start": 16 if is_small else 24}),
        "  " + comment("Photos usually do better from published weights, which need the timm extra and one download."),
        "  " + comment("To fine-tune, put these four lines in place of the four above:"),
        "  " + comment("model: timm/resnet18.a1_in1k"),
        "  " + comment("pretrained: true"),
        "  " + comment("freeze: [0, 0.5, 0.75]"),
        "  " + comment("backbone_lr: {min: 1e-4, max: 3e-3, log: true}"),
    ]
    return "\n".join(lines) + "\n"
