"""Chooses the probes and the fine-tunings that a starter file's time allows, at the speed that was measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hpo.core.auto_epochs import most_validated_images
from hpo.models.backbones.catalogue import (
    DINOV2_BASE,
    DINOV2_LARGE,
    DINOV2_PATCH_SIZE,
    DINOV2_SMALL,
    RESNET18,
    STARTER_BACKBONES,
)
from hpo.vision.starter.hardware import Hardware

LARGEST_THUMBNAIL = 64
"""Images up to this size are unlike those that the backbones were trained on, and gain more from training."""
FROZEN_FRACTION = 0.5
"""Fine-tuning starts with this much of a backbone frozen. That part runs once for each image, and on a budget the
steps that this buys gain more than training it would."""
_SMALL_SIZES = range(84, 225, DINOV2_PATCH_SIZE)
_DINOV2_SIZES = {DINOV2_SMALL: _SMALL_SIZES, DINOV2_BASE: (168, 224, 336), DINOV2_LARGE: (224, 336)}
_COMPACT_SIZES = (64, 96, 128, 160, 192, 224)
PROBE_SIZES: dict[str, Sequence[int]] = {model: _DINOV2_SIZES.get(model, _COMPACT_SIZES) for model in STARTER_BACKBONES}
_TUNED_SIZES: dict[str, Sequence[int]] = {DINOV2_SMALL: _SMALL_SIZES, DINOV2_BASE: (168, 224)}
"""DINOv2-large is not fine-tuned, since each of its checkpoints would take 5 GB."""
_START_UP_SECONDS, _READING_SECONDS_PER_IMAGE = 20, 0.008
"""Starting Ray, and decoding and looking for other shots. They come after the plan, and so are not measured."""
_PROBE_FRACTION, _PROBE_FRACTION_FOR_THUMBNAILS = 0.6, 0.4
"""The most of the time that the probes and their test may take. The rest is for whatever can beat them."""
_COMPACT_EPOCHS = 8


@dataclass(frozen=True)
class Workload:
    counts: Mapping[str, int]
    """The images in each split."""
    classes: int
    natural_size: int
    hardware: Hardware
    seconds: float
    has_limits: bool = False

    @property
    def has_thumbnails(self) -> bool:
        return self.natural_size <= LARGEST_THUMBNAIL

    @property
    def usable_seconds(self) -> float:
        reading = min(_READING_SECONDS_PER_IMAGE * sum(self.counts.values()), self.seconds / 4)
        return max(self.seconds - _START_UP_SECONDS - reading, self.seconds / 4)

    def forward_seconds(self, model: str, image_size: int, images: float) -> float:
        return STARTER_BACKBONES[model].flops(image_size) * images / self.hardware.flops_per_second

    def probe_seconds(self, model: str, image_size: int) -> float:
        validated = min(self.counts["val"], most_validated_images(self.classes))
        return self.forward_seconds(model, image_size, self.counts["train"] + validated)

    def epoch_seconds(self, model: str, image_size: int) -> float:
        """A backward pass costs twice the forward pass."""
        passes = 3 * (1 if model == RESNET18 else 1 - FROZEN_FRACTION)
        return self.forward_seconds(model, image_size, passes * self.counts["train"])

    def tuning_seconds(self, model: str, image_size: int) -> float:
        """k times the smallest size needs time for k² epochs. Until then, steps gain more than pixels do."""
        return (image_size / _SMALL_SIZES[0]) ** 2 * self.epoch_seconds(model, image_size)

    def test_seconds(self, model: str, image_size: int) -> float:
        return STARTER_BACKBONES[model].flops(image_size) * self.counts["test"] / self.hardware.test_flops_per_second


@dataclass(frozen=True)
class Candidate:
    model: str
    probe_size: int | None
    tuned_sizes: tuple[int, ...]
    """The image sizes at which it can be fine-tuned, smallest first."""


def choose_candidates(work: Workload, is_available: Callable[[str], bool]) -> list[Candidate]:
    """Cheapest first. `is_available` downloads a backbone, so it is asked only about those that would be used."""
    probes = _probes(work, is_available)
    probing = sum(work.probe_seconds(model, size) for model, size in probes.items()) / work.hardware.workers
    testing = max((work.test_seconds(model, size) for model, size in probes.items()), default=0)

    def fits(model: str, size: int) -> bool:
        training = work.tuning_seconds(model, size)
        return probing + training + max(testing, work.test_seconds(model, size)) <= work.usable_seconds

    candidates = [
        Candidate(model, probe_size, tuple(size for size in _TUNED_SIZES.get(model, ()) if fits(model, size)))
        for model, probe_size in probes.items()
    ]
    if (work.has_thumbnails or not probes) and is_available(RESNET18):
        candidates.append(compact_candidate(work, RESNET18, work.usable_seconds - probing - testing))
    return candidates


def _probes(work: Workload, is_available: Callable[[str], bool]) -> dict[str, int]:
    """Each DINOv2 gets the largest size that fits, on one worker and beside all the work on the smaller ones.

    Fine-tuning a small backbone gains more than probing a larger one, so it has the first claim on the time.
    """
    fraction = _PROBE_FRACTION_FOR_THUMBNAILS if work.has_thumbnails else _PROBE_FRACTION
    limit, spent, chosen = fraction * work.usable_seconds, 0.0, dict[str, int]()
    for model, sizes in _DINOV2_SIZES.items():
        size = _largest_probe(work, model, sizes, min(limit, limit * work.hardware.workers - spent))
        if model == DINOV2_SMALL and not work.has_thumbnails:
            size = size or sizes[0]  # A head on a part of the photos still beats a network from scratch.
        if size and is_available(model):
            chosen[model] = size
            spent += work.probe_seconds(model, size) + work.tuning_seconds(model, min(size, _SMALL_SIZES[-1]))
    return chosen


def _largest_probe(work: Workload, model: str, sizes: Sequence[int], seconds: float) -> int | None:
    useful = (size for size in sizes if size <= max(224, work.natural_size))
    affordable = (s for s in useful if work.probe_seconds(model, s) + work.test_seconds(model, s) <= seconds)
    return max(affordable, default=None)


def compact_candidate(work: Workload, model: str, seconds_left: float) -> Candidate:
    """A timm backbone, for thumbnails or in place of DINOv2. Below 64 px, its last stage would have one pixel."""
    sizes = [size for size in _COMPACT_SIZES if size <= max(128, work.natural_size)]
    tuned = [size for size in sizes if _COMPACT_EPOCHS * work.epoch_seconds(model, size) <= seconds_left]
    probed = _largest_probe(work, model, sizes, _PROBE_FRACTION * seconds_left) or sizes[0]
    return Candidate(model, None if work.has_thumbnails else probed, tuple(tuned or sizes[:1]))
