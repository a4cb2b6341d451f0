"""Writes a first sweep file for an image folder or CSV, suited to a CPU. Only image headers are read."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from hpo.vision.data.manifest import annotate
from hpo.vision.data.own_images import list_images, natural_shape
from hpo.vision.data.source import ProgressCallback, Source
from hpo.vision.data.splitting import complete_splits
from hpo.vision.starter.yaml_lines import comment, setting

_IMBALANCE_RATIO = 2
"""A dataset counts as imbalanced if its largest class is at least this many times its smallest."""
_MAX_SIZE_FOR_SMALL_STEM = 40
"""Images larger than this many pixels a side get ResNet's ImageNet stem, whose 4x downsampling suits a CPU."""
_IMAGES_PER_TRIAL = 30_000
"""The number of epochs is chosen so that a trial trains on about this many images in all."""
_IMAGES_PER_MINUTE = 10_000
"""The rough training speed of one CPU core on the models in the generated search space."""


def starter_for_images(path: Path, progress: ProgressCallback, warn: Callable[[str], None]) -> str:
    """The YAML text of a small ResNet search, with its image size, epochs and budget fitted to the dataset."""
    source = Source(path=path)
    manifest = list_images(path, source)
    annotations = annotate(path, manifest.entries)
    train_count = len(complete_splits(annotations, source)["train"])
    natural_size, channels = natural_shape(manifest.files(), progress)
    for warning in manifest.warnings:
        warn(warning)

    size = min(natural_size, 96 if train_count <= 2_000 else 64)
    epochs = min(30, max(3, round(_IMAGES_PER_TRIAL / train_count)))
    minutes_for_three_trials = 3 * epochs * train_count / _IMAGES_PER_MINUTE
    minutes = 10 * math.ceil(minutes_for_three_trials / 10)
    class_counts = Counter(entry.label for entry in manifest.entries).most_common()
    common, most = class_counts[0]
    rare, fewest = class_counts[-1]
    imbalanced = most >= _IMBALANCE_RATIO * fewest
    is_small = size <= _MAX_SIZE_FOR_SMALL_STEM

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
        setting("  batch_size", 16 if train_count < 500 else 32 if train_count < 5_000 else 64),
        *([setting("  class_weights", "balanced")] if imbalanced else []),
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
