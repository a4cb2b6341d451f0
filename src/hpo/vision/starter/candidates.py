"""Chooses the backbones, image sizes and depths of fine-tuning that a starter file's time allows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hpo.models.backbones.catalogue import CATALOGUE, DINOV2_BASE, DINOV2_LARGE, DINOV2_SMALL, RESNET18
from hpo.vision.starter.hardware import Hardware

LARGEST_THUMBNAIL = 64
"""Images up to this size are unlike those that the backbones were trained on, and gain more from training."""
PATCH_DROPOUT = 0.5
"""On a budget, twice the steps on half of the patches gain more than the missing patches lose."""
_DINOV2_SIZES = {DINOV2_SMALL: (84, 112, 140, 168, 224), DINOV2_BASE: (168, 224, 336), DINOV2_LARGE: (224, 336)}
_RESNET_SIZES = (96, 128, 160, 224)
_FREEZE = (0.75, 0.5, 0.0)
_START_UP_SECONDS, _DECODING_SECONDS_PER_IMAGE = 25, 0.002
_FEWEST_IMAGES, _FEWEST_PER_CLASS = 400, 15
"""A head on photos has most of its final accuracy with this many training images."""
_FEWEST_TO_COMPARE_SIZES = 200
"""On fewer validation images, a smaller size would come out ahead by chance more often than by merit."""
_FIRST_JOB_IMAGES, _VALIDATED_IMAGES = 128, 500
_PROBE_OF_TIME = 0.6
"""The most that a linear probe may cost, with its validation and its test."""
_COMPARING_OF_TIME, _RIVAL_OF_TIME = 0.4, 0.05
"""The most that the first jobs of all probes may cost, and that of a backbone's second, smaller size."""
_FINE_TUNING_OF_TIME = 0.4
_FINE_TUNING_EPOCHS = 3
_WHOLE_OF_TIME, _TRYING_OF_TIME = 0.75, 0.08
"""The most that a whole fine-tuning may cost, and its first job, which is time lost wherever a probe wins."""
_WHOLE_EPOCHS, _FEWEST_WHOLE_EPOCHS = 4, 1.5
"""The epochs that must fit to fine-tune all of a DINOv2 above 112 px, and up to it, where pixels gain more."""
_TUNED_WHOLE = (*((DINOV2_SMALL, size) for size in _DINOV2_SIZES[DINOV2_SMALL]), (DINOV2_BASE, 224))


@dataclass(frozen=True)
class Workload:
    counts: Mapping[str, int]
    """The images in each split."""
    classes: int
    natural_size: int
    hardware: Hardware
    seconds: float

    @property
    def has_thumbnails(self) -> bool:
        return self.natural_size <= LARGEST_THUMBNAIL

    @property
    def validated(self) -> int:
        return min(self.counts["val"], _VALIDATED_IMAGES)

    def share_of_time(self, model: str, image_size: int, images: float) -> float:
        """The fraction of the time after the start-up that one worker needs for so many forward passes."""
        decoding = 0 if self.has_thumbnails else _DECODING_SECONDS_PER_IMAGE * sum(self.counts.values())
        usable = max(self.seconds - _START_UP_SECONDS - decoding, self.seconds / 4)
        return CATALOGUE[model].flops(image_size) * images / self.hardware.flops_per_second / usable

    def first_job(self, model: str, image_size: int) -> float:
        """The fraction of the time that a trial needs for its first result."""
        return self.share_of_time(model, image_size, self.validated + _FIRST_JOB_IMAGES)


@dataclass(frozen=True)
class Candidate:
    model: str
    image_size: int
    freeze: tuple[float, ...]
    """The values to search, from the most frozen on. 1 is a linear probe."""


def choose_candidates(work: Workload, is_available: Callable[[str], bool]) -> list[Candidate]:
    """Cheapest first. `is_available` downloads a backbone, so it is asked only about those that would be used."""
    probes = _dinov2_probes(work, is_available)
    depths = {probe: (1, *filter(None, _affordable_freeze(work, *probe))) for probe in probes}
    if whole := _whole_dinov2(work, {model for model, _ in probes}):
        depths[whole] = (*depths.get(whole, ()), 0.0)
    candidates = [Candidate(model, size, freeze) for (model, size), freeze in depths.items()]
    if (work.has_thumbnails or not probes) and is_available(RESNET18):
        candidates.append(_resnet(work))
    return sorted(candidates, key=lambda each: CATALOGUE[each.model].flops(each.image_size))


def _dinov2_probes(work: Workload, is_available: Callable[[str], bool]) -> list[tuple[str, int]]:
    """Each backbone at the largest size that it can afford, and the smallest also at a size that costs far less."""
    train = work.counts["train"]
    enough = train if work.has_thumbnails else min(train, max(_FEWEST_IMAGES, _FEWEST_PER_CLASS * work.classes))
    images, chosen = enough + work.validated + work.counts["test"], list[tuple[str, int]]()
    for model, sizes in _DINOV2_SIZES.items():
        useful = [size for size in sizes if size <= max(224, work.natural_size)]
        affordable = [size for size in useful if work.share_of_time(model, size, images) <= _PROBE_OF_TIME]
        if model == DINOV2_SMALL and not work.has_thumbnails:
            affordable = affordable or useful[:1]  # Even a few photos make a better head than a network from scratch.
        if not affordable:
            break
        added = [(model, affordable[-1])]
        if model == DINOV2_SMALL and work.validated >= _FEWEST_TO_COMPARE_SIZES:
            far_smaller = [size for size in affordable if 1.5 * size <= affordable[-1]]
            added += [(model, size) for size in far_smaller if work.first_job(model, size) <= _RIVAL_OF_TIME][-1:]
        comparing = sum(work.first_job(*each) for each in (*chosen, *added))
        if model != DINOV2_SMALL and comparing > _COMPARING_OF_TIME * work.hardware.workers:
            break
        if is_available(model):
            chosen += added
    return chosen


def _whole_dinov2(work: Workload, models: set[str]) -> tuple[str, int] | None:
    """The backbone and size to fine-tune with nothing frozen, for images that its features do not tell apart."""

    def fits(model: str, size: int) -> bool:
        epochs = _WHOLE_EPOCHS if size > 112 else _FEWEST_WHOLE_EPOCHS
        trained = 3 * (1 - PATCH_DROPOUT) * epochs * work.counts["train"] / work.hardware.training_speed_up
        is_cheap_to_try = work.first_job(model, size) <= _TRYING_OF_TIME
        return is_cheap_to_try and work.share_of_time(model, size, trained + work.counts["test"]) <= _WHOLE_OF_TIME

    affordable = [(model, size) for model, size in _TUNED_WHOLE if model in models and fits(model, size)]
    return affordable[-1] if affordable else None


def _resnet(work: Workload) -> Candidate:
    if work.has_thumbnails:
        # Below 64 px, a step is hardly cheaper, and the last stage is left with a single pixel.
        size = 128 if 0 in _affordable_freeze(work, RESNET18, 128) else 64
        return Candidate(RESNET18, size, (0.5, 0.0) if 0 in _affordable_freeze(work, RESNET18, size) else (0.5,))
    everything = sum(work.counts.values())
    sizes = [size for size in _RESNET_SIZES if work.share_of_time(RESNET18, size, everything) <= _PROBE_OF_TIME]
    size = max(sizes, default=_RESNET_SIZES[0])
    return Candidate(RESNET18, size, (1, *_affordable_freeze(work, RESNET18, size)))


def _affordable_freeze(work: Workload, model: str, image_size: int) -> tuple[float, ...]:
    """The depths at which a few epochs fit. The frozen part runs once, and the rest forwards and backwards."""
    images = work.counts["train"] + work.validated

    def passes(freeze: float) -> float:
        return freeze + 3 * _FINE_TUNING_EPOCHS * (1 - freeze)

    shares = {freeze: work.share_of_time(model, image_size, images * passes(freeze)) for freeze in _FREEZE}
    return tuple(freeze for freeze, share in shares.items() if share <= _FINE_TUNING_OF_TIME)
