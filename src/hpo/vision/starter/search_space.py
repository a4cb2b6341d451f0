"""The first trials and the `parameters` of a starter sweep file, for the backbones that its time allows."""

from typing import Any

from hpo.config.yaml_lines import cases, comment, setting
from hpo.models.backbones.catalogue import RESNET18
from hpo.vision.starter.candidates import Candidate, Workload

_MAX_SIZE_FOR_SMALL_STEM = 40
"""Images larger than this many pixels a side get ResNet's ImageNet stem, whose 4x downsampling suits a CPU."""
_SCRATCH = "resnet"
_IS_SCRATCH = f'model == "{_SCRATCH}"'


def batch_size(work: Workload) -> int:
    if work.counts["train"] < 5_000:
        return 16 if work.counts["train"] < 500 else 32
    return 128 if work.hardware.has_gpu else 64 if work.has_thumbnails else 32


def scratch_size(work: Workload) -> int:
    return min(work.natural_size, 128 if work.hardware.has_gpu else 96 if work.counts["train"] <= 2_000 else 64)


def first_points(work: Workload, candidates: list[Candidate]) -> list[dict[str, Any]]:
    """Every linear probe, the fine-tuning of the cheapest backbone that can afford it, and a ResNet from scratch."""

    def point(candidate: Candidate, freeze: float) -> dict[str, Any]:
        return {"model": candidate.model, "image_size": candidate.image_size, "freeze": freeze}

    probes = [point(each, 1) for each in candidates if 1 in each.freeze]
    tuned = [point(each, each.freeze[-1]) for each in candidates if each.freeze[-1] < 1]
    return [*probes, *tuned[:1], {"model": _SCRATCH}]


def model_lines(work: Workload, candidates: list[Candidate]) -> list[str]:
    size, on_gpu = scratch_size(work), work.hardware.has_gpu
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


def training_lines(work: Workload, candidates: list[Candidate], resize: str) -> list[str]:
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
