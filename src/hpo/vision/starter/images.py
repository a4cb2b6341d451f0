"""Writes a first sweep file for a folder or a table of images, fitted to the images, the hardware and the time."""

import os
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from hpo.config.datasets import HELD_OUT_FRACTION
from hpo.config.document import document_of
from hpo.config.settings import Data, Search, Settings, parse_settings
from hpo.config.yaml_lines import comment, flow, setting, shortest_form
from hpo.core.auto_epochs import most_validated_images
from hpo.core.formatting import printable
from hpo.datasets.arrays import SPLITS, Rows, class_counts
from hpo.datasets.detection.groups import find_groups_in_paths
from hpo.datasets.manifest import annotate
from hpo.datasets.opening import open_source
from hpo.datasets.own_images import read_shapes, similar_class_warnings
from hpo.datasets.source import Annotations, no_progress
from hpo.datasets.sources import detect_and_list
from hpo.datasets.splitting import complete_splits, planned_sizes
from hpo.models.backbones.catalogue import RESNET18, STARTER_BACKBONES
from hpo.models.backbones.hub import HubError
from hpo.models.backbones.published import fetch_catalogued
from hpo.vision.starter.candidates import Candidate, Workload, choose_candidates
from hpo.vision.starter.hardware import Hardware, measure_hardware
from hpo.vision.starter.search_space import first_points, model_lines, scratch_sizes, training_lines

DEFAULT_SECONDS = 600
_SAMPLED_HEADERS = 1_000
_CLASSES_SHOWN = 30
_WANTED_VAL_IMAGES, _LARGEST_VAL_FRACTION = 100, 0.25
_IMBALANCE_RATIO = 2
"""A dataset counts as imbalanced if its largest class is at least this many times its smallest."""
_FEWEST_IMAGES_TO_RANK_BY_ACCURACY, _MOST_CLASSES_TO_RANK_BY_LOSS = 1_000, 20
"""With many classes there are errors enough to count, and label smoothing helps, although it raises the loss."""
_FEWEST_EPOCHS_TO_SEARCH = 20
"""With time for fewer on all workers together, sampled trials would take more from the listed ones than they find."""
_PAUSED_MEGABYTES = 10_000
_WAITING = "Could not be downloaded: "
_WHILE_WAITING = "Once it can be, `hpo run` sets this sweep aside for a better one. Delete both lines to keep it."

Message = Callable[[str], None]


def settings_for_images(path: Path, overrides: Sequence[str], more: Sequence[Path] = ()) -> Settings:
    """The settings that a command line gives for the images at `path` and `more`, before anything is known of them."""
    # Absolute, since there is no telling where the file will be saved. This keeps the name of a symbolic link.
    paths = [Path(os.path.abspath(each)) for each in (path, *more)]  # noqa: PTH100
    stem = "+".join(each.name if each.is_dir() else each.stem.removesuffix(".tar") for each in paths)
    name = re.sub(r"[\\\x00-\x1f]", "_", stem).lstrip(".")
    name = os.fsencode(name)[:200].decode(errors="ignore").strip() or "sweep"  # What can name the sweep's folder.
    document = document_of({"name": name, "data": {"path": paths if more else paths[0]}, "parameters": {}})
    for assignment in overrides:
        document.override(assignment)
    return parse_settings(document)


def starter_for_images(
    settings: Settings,
    warn: Message,
    note: Message,
    *,
    measure: Callable[[], Hardware] | None = None,
    is_for_a_run: bool = False,
    note_measurement: Message | None = None,
) -> str:
    """The YAML text. The weights that it names are downloaded now, so that it names none that cannot be had.

    A run shows the warnings about the images itself, and keeps the file in the sweep's folder. `measure` gives the
    workers, if they may not be this machine's. `note_measurement` keeps those notes apart from the ones of downloads.
    """
    assert settings.data is not None
    data, manifest = detect_and_list(settings.data, warn)
    seconds, source = settings.budget.time or DEFAULT_SECONDS, open_source(data, Path.cwd())
    assert source.path is not None
    annotations = annotate(source.path, manifest.entries, multi_label=source.multi_label)
    given = data.model_dump(exclude_unset=True, exclude_none=True)
    guess = None if "groups" in settings.data.model_fields_set else find_groups_in_paths(manifest.entries)
    if guess and not guess.is_named and given.get("groups") == [guess.pattern]:
        del given["groups"]  # They may be exposures or cameras. A run finds them again, and checks them by the pixels.
    source = source if "val_fraction" in given else replace(source, val_fraction=_val_fraction(annotations))
    counts = planned_sizes(annotations, source)
    files = manifest.files()
    shapes = read_shapes(random.Random(0).sample(files, min(len(files), _SAMPLED_HEADERS)), no_progress)
    if not data.bands and shapes.banded and (shapes.banded.pages, shapes.banded.bands) == (3, 1):
        given["bands"] = [1, 2, 3]
    elif not data.bands:
        shapes.warnings_about_bands()  # Only to ask now. The run gives the warnings.
    if not is_for_a_run:
        note(_counts_table(annotations, complete_splits(annotations, source)))
        note("These counts change if some images are copies of others. `hpo check` looks for those.")
        for warning in (*manifest.warnings, *similar_class_warnings(annotations.classes)):
            warn(warning)

    hardware, resize = measure() if measure else measure_hardware(settings, None, note), source.resize
    natural_size = data.image_size or shapes.natural_size(resize, 2048)
    work = Workload(counts, len(annotations.classes), natural_size, hardware, seconds, bool(settings.limits))

    def choose(is_available: Callable[[str], bool]) -> list[Candidate]:
        if not settings.limits:
            return choose_candidates(work, is_available)
        from hpo.vision.starter.within_limits import within_limits

        channels = data.channels or len(given.get("bands", ())) or (1 if shapes.is_grey else 3)
        return within_limits(work, settings.limits, annotations, channels, is_available, note_measurement or note)

    candidates, missing = _available_candidates(choose, warn, note)
    points = first_points(work, candidates)
    largest = max(scratch_sizes(work) + [max([each.probe_size or 0, *each.tuned_sizes]) for each in candidates])
    metric, metric_remark = _metric(annotations, counts["val"] if candidates else None)
    time = f"{seconds / 60:g}m" if seconds % 30 == 0 else f"{seconds:g}s"

    # A user who has set only a validation split aside will want to score the model on it.
    val_is_users_test = len(annotations.splits["val"]) > 0 and not len(annotations.splits["test"])
    lines = [
        comment(f"{len(files):,} images in {work.classes:,} classes, in a search for {time} on {hardware.describe()}."),
        comment(
            "Edit it as you like, and run the same command again."
            if is_for_a_run
            else "Save this as sweep.yaml. `hpo check sweep.yaml` shows the plan, and `hpo run sweep.yaml` starts it."
        ),
        *(
            comment(f"{model}: {entry.megabytes:,} MB from huggingface.co, under {entry.licence}")
            for model, entry in {each.model: STARTER_BACKBONES[each.model] for each in candidates}.items()
        ),
        *([comment(f"{_WAITING}{', '.join(missing)}"), comment(_WHILE_WAITING)] if missing and is_for_a_run else []),
        *([setting("name", settings.name)] if is_for_a_run else []),
        "data:",
        *_data_lines(given),
        setting(
            "  image_size",
            data.image_size or min(work.natural_size, largest),
            "decoded once at this size; each trial scales from it",
        ),
        setting("  resize", resize, "`squash` and `pad` keep the whole image, and `crop` only the central square"),
        *([setting("  val_fraction", source.val_fraction)] * (source.val_fraction != HELD_OUT_FRACTION)),
        setting("metric", metric, metric_remark),
        _budget(work, time, points),
        *([setting("limits", settings.limits.model_dump(exclude_none=True))] if settings.limits else []),
        *([] if hardware.has_gpu else [setting("resources", {"cpus_per_trial": hardware.cores})]),
        "search:",
        *_max_paused(candidates, hardware),
        "  points_to_evaluate:  " + comment("the first trials; the sampler proposes the rest"),
        *(f"    - {flow(point)}" for point in points),
        "parameters:",
        setting("  epochs", "auto"),
        *([setting("  class_weights", "balanced")] if metric == "val_balanced_accuracy" else []),
        *([setting("  label_smoothing", 0)] if metric in ("val_loss", "val_average_precision") else []),
        *model_lines(work, candidates, is_multi_label=annotations.labels.ndim > 1, refits=not val_is_users_test),
        *training_lines(work, candidates, resize),
    ]
    return "\n".join(lines) + "\n"


def _counts_table(annotations: Annotations, splits: dict[str, Rows]) -> str:
    """The images of each class in each split, as lines of text."""
    classes = annotations.classes
    by_split = (class_counts(annotations.labels[splits[split]], len(classes)).tolist() for split in SPLITS)
    rows = [(printable(name), *map("{:,}".format, counts)) for name, *counts in zip(classes, *by_split, strict=True)]
    rows[_CLASSES_SHOWN:] = [(f"and {len(rows) - _CLASSES_SHOWN:,} more", "", "", "")] * (len(rows) > _CLASSES_SHOWN)
    title = "label" if annotations.labels.ndim > 1 else "class"
    rows = [(title, *SPLITS), *rows, ("all images", *(f"{len(splits[split]):,}" for split in SPLITS))]
    width = max(len(name) for name, *_ in rows)
    return "\n".join(f"{name:{width}}" + "".join(f"{cell:>9}" for cell in cells).rstrip() for name, *cells in rows)


def _data_lines(keys: dict[str, Any]) -> list[str]:
    """The lines of `data` that the layout and the command line give, but for those that the starter always writes."""
    lines = []
    for name in (name for name in Data.model_fields if name in keys.keys() - {"image_size", "resize", "val_fraction"}):
        if isinstance(value := keys[name], dict) and value:
            inner_lines = (setting(f"    {flow(inner)}", shortest_form(each)) for inner, each in value.items())
            lines += [f"  {name}:", *inner_lines]
        else:
            lines.append(setting(f"  {name}", shortest_form(list(value) if isinstance(value, tuple) else value)))
    return lines


def _available_candidates(
    choose: Callable[[Callable[[str], bool]], list[Candidate]], warn: Message, note: Message
) -> tuple[list[Candidate], list[str]]:
    """Also returns the backbones that would have been used if they could be had."""
    failures: dict[str, str] = {}

    @cache
    def is_available(model: str) -> bool:
        try:
            fetch_catalogued(model, note)
        except HubError as error:
            failures[model] = error.reason
        return model not in failures

    candidates = choose(is_available)
    if failures:
        consequence = (
            "does without them" if candidates else "trains from scratch, which on photos gives a far worse model"
        )
        warn(
            f"The weights of {' and '.join(failures)} are not cached, and could not be downloaded "
            f"({next(iter(failures.values()))}). So this sweep {consequence}. To use them, run the same command "
            "where huggingface.co can be reached, or with HF_HOME at a cache that has them."
        )
    return candidates, list(failures)


def has_gained_weights(starter: str, note: Message) -> bool:
    """Whether a starter file was written without some backbone that can be had now. That one is downloaded."""
    waiting = re.search(f"^# {re.escape(_WAITING)}(.+)", starter, re.MULTILINE)
    for model in STARTER_BACKBONES.keys() & set(waiting[1].strip().split(", ") if waiting else ()):
        with suppress(HubError):
            fetch_catalogued(model, note)
            return True
    return False


def _val_fraction(annotations: Annotations) -> float:
    """A small set gives more of its images to validation, to tell trials apart, and a large one only what is used."""
    if len(annotations.splits["val"]):
        return HELD_OUT_FRACTION
    images = max(1, len(annotations.splits["train"]))
    wanted, used = max(HELD_OUT_FRACTION, _WANTED_VAL_IMAGES / images), most_validated_images(len(annotations.classes))
    return float(f"{min(_LARGEST_VAL_FRACTION, wanted, used / images):.2g}")


def _metric(annotations: Annotations, val_images: int | None) -> tuple[str, str]:
    """The metric, and the reason for it. `val_images` is None if all trials are from scratch."""
    if annotations.labels.ndim > 1:
        return "val_average_precision", "it does not depend on the thresholds of the labels"
    sizes = class_counts(annotations.labels, len(annotations.classes)).tolist()
    (common, most), *_, (rare, fewest) = Counter(dict(zip(annotations.classes, sizes, strict=True))).most_common()
    if most >= _IMBALANCE_RATIO * fewest:
        return "val_balanced_accuracy", f"'{common}' has {most:,} images, and '{rare}' only {fewest:,}"
    has_few_classes = len(sizes) <= _MOST_CLASSES_TO_RANK_BY_LOSS
    if has_few_classes and val_images is not None and val_images < _FEWEST_IMAGES_TO_RANK_BY_ACCURACY:
        return "val_loss", f"on {val_images} images, accuracy would not tell good models apart"
    return "val_accuracy", ""


def _budget(work: Workload, time: str, points: list[dict[str, Any]]) -> str:
    def epoch_seconds(point: dict[str, Any]) -> float:
        if point.get("freeze") == 1:
            return work.probe_seconds(point["model"], point["image_size"])
        # ResNet-18 stands in for the network from scratch, which costs less.
        return work.epoch_seconds(point["model"] if "freeze" in point else RESNET18, point["image_size"])

    epochs = work.usable_seconds * work.hardware.workers / max(map(epoch_seconds, points))
    if epochs >= _FEWEST_EPOCHS_TO_SEARCH:
        return setting("budget", {"time": time}, "raise it and run again to search on")
    trials = len(points) + work.hardware.workers - 1
    return setting("budget", {"time": time, "trials": trials}, "there is time for few epochs; raise both to search on")


def _max_paused(candidates: list[Candidate], hardware: Hardware) -> list[str]:
    """A paused fine-tuning keeps its weights, their average, and the optimizer's two moments."""
    megabytes = 4 * max((STARTER_BACKBONES[each.model].megabytes for each in candidates if each.tuned_sizes), default=1)
    trials = max(hardware.workers, _PAUSED_MEGABYTES // megabytes)
    remark = f"each takes up to {megabytes:,} MB of disk"
    return [setting("  max_paused", trials, remark)] if trials < Search().max_paused else []
