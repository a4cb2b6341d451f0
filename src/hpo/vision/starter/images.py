"""Writes a first sweep file for an image folder or CSV, fitted to the images, the hardware and the time."""

import random
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from hpo.config.datasets import HELD_OUT_FRACTION
from hpo.models.backbones.catalogue import CATALOGUE, RESNET18
from hpo.models.backbones.hub import HubError
from hpo.models.backbones.published import fetch_catalogued
from hpo.vision.data.manifest import Manifest, annotate
from hpo.vision.data.own_images import ImageShapes, list_images, read_shapes
from hpo.vision.data.source import Annotations, Source, no_progress
from hpo.vision.data.splitting import complete_splits
from hpo.vision.starter.candidates import Candidate, Workload, choose_candidates
from hpo.vision.starter.hardware import detect_hardware
from hpo.vision.starter.yaml_lines import cases, comment, flow, setting

DEFAULT_SECONDS = 600
_SAMPLED_HEADERS = 1_000
_WANTED_VAL_IMAGES, _LARGEST_VAL_FRACTION = 100, 0.25
_IMBALANCE_RATIO = 2
"""A dataset counts as imbalanced if its largest class is at least this many times its smallest."""
_FEWEST_IMAGES_TO_RANK_BY_ACCURACY = 1_000
_MOST_ELONGATION_TO_CROP, _MOST_VARIATION_TO_SQUASH = 1.55, 2
"""Photos are at most 3:2. Longer images are squashed, unless their shapes differ by more than this factor."""
_MAX_SIZE_FOR_SMALL_STEM = 40
"""Images larger than this many pixels a side get ResNet's ImageNet stem, whose 4x downsampling suits a CPU."""
_SHARE_OF_A_SLOW_EPOCH, _SAMPLED_TRIALS_WITH_SLOW_EPOCHS = 0.1, 1
_SCRATCH = "resnet"
_IS_SCRATCH = f'model == "{_SCRATCH}"'

Message = Callable[[str], None]


def starter_for_images(path: Path, seconds: float, warn: Message, note: Message, name: str | None = None) -> str:
    """The YAML text. The weights that it names are downloaded now, so that it names none that cannot be had."""
    manifest = list_images(path, Source(path=path))
    annotations = annotate(path, manifest.entries)
    source = Source(path=path, val_fraction=_val_fraction(annotations))
    counts = {split: len(rows) for split, rows in complete_splits(annotations, source).items()}
    files = manifest.files()
    shapes = read_shapes(random.Random(0).sample(files, min(len(files), _SAMPLED_HEADERS)), no_progress)
    if name is None:  # A run gives these itself.
        for warning in manifest.warnings:
            warn(warning)

    resize, why = _choose_resize(shapes)
    hardware = detect_hardware()
    work = Workload(counts, len(annotations.classes), shapes.natural_size(resize, 2048), hardware, seconds)
    candidates = _available_candidates(work, warn, note)
    largest = max([_scratch_size(work), *(each.image_size for each in candidates)])
    points = _first_points(work, candidates)
    metric, metric_remark = _metric(manifest, counts["val"] if candidates else None)
    time = f"{seconds / 60:g}m" if seconds % 30 == 0 else f"{seconds:g}s"
    resources = {"gpus_per_trial": 0, "cpus_per_trial": hardware.cores, "max_concurrent": hardware.workers}

    lines = [
        comment(f"{len(files):,} images in {work.classes:,} classes, in a search for {time} on {hardware.describe()}."),
        comment(
            "Edit it as you like, and run the same command again."
            if name
            else "Save this as sweep.yaml. `hpo check sweep.yaml` shows the plan, and `hpo run sweep.yaml` starts it."
        ),
        *(
            comment(f"{model}: {CATALOGUE[model].megabytes:,} MB from huggingface.co, under {CATALOGUE[model].licence}")
            for model in dict.fromkeys(each.model for each in candidates)
        ),
        *([setting("name", name)] if name else []),
        "data:",
        # Absolute, since there is no telling where the printed file will be saved.
        setting("  path", str(path.absolute())),
        setting(
            "  image_size",
            min(work.natural_size, largest),
            "decoded once at this size; each trial scales from it",
        ),
        setting("  resize", resize, why),
        *([setting("  val_fraction", source.val_fraction)] * (source.val_fraction != HELD_OUT_FRACTION)),
        setting("metric", metric, metric_remark),
        _budget(work, time, len(points)),
        *([] if hardware.has_gpu else [setting("resources", resources)]),
        "search:",
        "  points_to_evaluate:  " + comment("the first trials; the sampler proposes the rest"),
        *(f"    - {flow(point)}" for point in points),
        "parameters:",
        setting("  epochs", "auto"),
        setting("  batch_size", _batch_size(work)),
        *([setting("  class_weights", "balanced")] if metric == "val_balanced_accuracy" else []),
        *([setting("  label_smoothing", 0)] if metric == "val_loss" else []),
        *_models(work, candidates),
        *_training(work, candidates, resize),
    ]
    return "\n".join(lines) + "\n"


def _available_candidates(work: Workload, warn: Message, note: Message) -> list[Candidate]:
    failures: dict[str, str] = {}

    @cache
    def is_available(model: str) -> bool:
        try:
            fetch_catalogued(model, note)
        except HubError as error:
            failures[model] = error.reason
        return model not in failures

    candidates = choose_candidates(work, is_available)
    if failures:
        consequence = (
            "does without them" if candidates else "trains from scratch, which on photos gives a far worse model"
        )
        warn(
            f"The weights of {' and '.join(failures)} are not cached, and could not be downloaded "
            f"({next(iter(failures.values()))}). So this sweep {consequence}. To use them, start a new sweep where "
            "huggingface.co can be reached, or with HF_HOME at a cache that has them."
        )
    return candidates


def _val_fraction(annotations: Annotations) -> float:
    """A small set gives more of its images to validation, which otherwise could not tell the trials apart."""
    if len(annotations.splits["val"]):
        return HELD_OUT_FRACTION
    wanted = _WANTED_VAL_IMAGES / max(1, len(annotations.splits["train"]))
    return round(min(_LARGEST_VAL_FRACTION, max(HELD_OUT_FRACTION, wanted)), 2)


def _choose_resize(shapes: ImageShapes) -> tuple[str, str]:
    if shapes.elongation <= _MOST_ELONGATION_TO_CROP:
        return "crop", "the central square; `squash` and `pad` keep the whole image"
    ratios = sorted(longer / shorter for shorter, longer in shapes.sizes)
    varies = ratios[-1 - len(ratios) // 10] > _MOST_VARIATION_TO_SQUASH * ratios[len(ratios) // 10]
    return "pad" if varies else "squash", f"`crop` would cut off {1 - 1 / shapes.elongation:.0%} of a usual image"


def _metric(manifest: Manifest, val_images: int | None) -> tuple[str, str]:
    """The metric, and the reason for it. `val_images` is None if all trials are from scratch."""
    (common, most), *_, (rare, fewest) = Counter(entry.label for entry in manifest.entries).most_common()
    if most >= _IMBALANCE_RATIO * fewest:
        return "val_balanced_accuracy", f"'{common}' has {most:,} images, and '{rare}' only {fewest:,}"
    if val_images is not None and val_images < _FEWEST_IMAGES_TO_RANK_BY_ACCURACY:
        return "val_loss", f"on {val_images} images, accuracy would not tell good models apart"
    return "val_accuracy", ""


def _budget(work: Workload, time: str, first_trials: int) -> str:
    epoch_share = work.share_of_time(RESNET18, _scratch_size(work), 3 * work.counts["train"])
    if epoch_share < _SHARE_OF_A_SLOW_EPOCH:
        return setting("budget", {"time": time}, "raise it and run again to search on")
    trials = first_trials + _SAMPLED_TRIALS_WITH_SLOW_EPOCHS * work.hardware.workers
    return setting("budget", {"time": time, "trials": trials}, "there is time for few epochs, so few trials share it")


def _batch_size(work: Workload) -> int:
    if work.counts["train"] < 5_000:
        return 16 if work.counts["train"] < 500 else 32
    return 128 if work.hardware.has_gpu else 64 if work.has_thumbnails else 32


def _scratch_size(work: Workload) -> int:
    return min(work.natural_size, 128 if work.hardware.has_gpu else 96 if work.counts["train"] <= 2_000 else 64)


def _first_points(work: Workload, candidates: list[Candidate]) -> list[dict[str, Any]]:
    """Every linear probe, the fine-tuning of the cheapest backbone that can afford it, and a ResNet from scratch."""

    def point(candidate: Candidate, freeze: float) -> dict[str, Any]:
        return {"model": candidate.model, "image_size": candidate.image_size, "freeze": freeze}

    probes = [point(each, 1) for each in candidates if 1 in each.freeze]
    tuned = [point(each, each.freeze[-1]) for each in candidates if each.freeze[-1] < 1]
    return [*probes, *tuned[:1], {"model": _SCRATCH}]


def _models(work: Workload, candidates: list[Candidate]) -> list[str]:
    size, on_gpu = _scratch_size(work), work.hardware.has_gpu
    is_small = size <= _MAX_SIZE_FOR_SMALL_STEM
    widths = [32, 48, 64] if on_gpu else [8, 16, 24] if is_small else [16, 24, 32]
    scratch = [
        "  " + comment("From scratch"),
        setting("  layers", [2 if on_gpu else 1] * (3 if is_small else 4)),
        setting("  layout", "small" if is_small else "imagenet"),
        setting("  width", {"values": widths, "start": widths[1]}),
    ]
    if not candidates:
        return [setting("  model", _SCRATCH), setting("  image_size", size), *scratch]

    models = list(dict.fromkeys(each.model for each in candidates))
    sizes = {model: [each.image_size for each in candidates if each.model == model] for model in models}
    depths = [
        {"values": list(each.freeze), "when": f'model == "{each.model}" and image_size == {each.image_size}'}
        for each in candidates
        if each.freeze != (1,)
    ]
    return [
        setting("  model", [*models, _SCRATCH]),
        *cases(
            "  image_size",
            [*({"values": sizes[m], "when": f'model == "{m}"'} for m in models), {"value": size, "when": _IS_SCRATCH}],
        ),
        *scratch,
        "  " + comment("From published weights. With `freeze: 1` only the head is fitted, to cached features."),
        setting("  pretrained", True),
        setting("  fit_head", True),
        *(cases("  freeze", [*depths, {"value": 1}]) if depths else [setting("  freeze", 1)]),
    ]


def _training(work: Workload, candidates: list[Candidate], resize: str) -> list[str]:
    tuned = {each.model for each in candidates if each.freeze[-1] < 1}
    trains = {"when": f"{_IS_SCRATCH} or freeze < 1"} if candidates else {}
    from_scratch, tunes = {"when": _IS_SCRATCH} if candidates else {}, {"when": "freeze < 1"}

    def log_range(low: float, start: float, high: float, when: dict[str, str]) -> dict[str, Any]:
        return {"min": low, "max": high, "log": True, "start": start, **when}

    def choice(*values: Any, when: dict[str, str]) -> dict[str, Any]:
        return {"values": list(values), "start": values[0], **when}

    lines = [
        "  " + comment("Training by gradient descent"),
        setting("  optimizer", {"value": "muon", **from_scratch} if candidates else "muon"),
        *cases(
            "  lr", [log_range(3e-3, 1e-2, 3e-2, from_scratch), *[log_range(1e-4, 1e-3, 3e-3, tunes)] * bool(tuned)]
        ),
        setting("  weight_decay", log_range(1e-2, 0.1, 0.5, trains)),
        setting("  augmentation", choice("none", "crop", when=trains if work.has_thumbnails else from_scratch)),
        setting("  hflip", choice(False, True, when=trains), "for views from above, add `vflip` and `rot90`"),
    ]
    if tuned:
        bounds = (1e-4, 5e-4, 2e-3) if work.has_thumbnails else (2e-5, 1e-4, 5e-4)
        convolutional = log_range(*bounds, {"when": f'freeze < 1 and model == "{RESNET18}"'})
        rates = [convolutional] * (RESNET18 in tuned) + [log_range(5e-6, 2e-5, 1e-4, tunes)] * bool(tuned - {RESNET18})
        lines += [
            *cases("  backbone_lr", rates),
            setting("  layer_decay", choice(1, 0.8, when=tunes)),
            setting("  drop_path", choice(0, 0.1, when=tunes)),
        ]
    if tuned and not work.has_thumbnails and resize == "crop":
        lines += [
            setting("  crop_scale", choice(1, 0.4, when=tunes)),
            setting("  color_jitter", choice(0, 0.2, when=tunes)),
        ]
    return lines
