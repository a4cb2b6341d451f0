"""The first trials and the `parameters` of a starter sweep file, for the backbones that its time allows."""

from typing import Any

from hpo.config.yaml_lines import cases, comment, setting
from hpo.models.backbones.catalogue import RESNET18
from hpo.vision.starter.candidates import PATCH_DROPOUT, Candidate, Workload

_MAX_SIZE_FOR_SMALL_STEM = 40
"""Images larger than this many pixels a side get ResNet's ImageNet stem, whose 4x downsampling suits a CPU."""
_SMALL_SCRATCH_SIZE = 28
_FEWEST_IMAGES_WITHOUT_AUGMENTATION = 10_000
"""On fewer, a small network takes so many epochs that it would learn unchanged images by heart."""
_SCRATCH = "resnet"
_IS_SCRATCH = f'model == "{_SCRATCH}"'


def batch_size(work: Workload) -> int:
    if work.counts["train"] < 5_000:
        return 16 if work.counts["train"] < 500 else 32
    return 128 if work.hardware.has_gpu else 64 if work.has_thumbnails else 32


def scratch_sizes(work: Workload) -> list[int]:
    """Smallest first. Drawings and scans often need no more than that, and its epochs are cheap."""
    largest = min(work.natural_size, 128 if work.hardware.has_gpu else 96 if work.counts["train"] <= 2_000 else 64)
    return [largest] if largest <= _MAX_SIZE_FOR_SMALL_STEM else [_SMALL_SCRATCH_SIZE, largest]


def first_points(work: Workload, candidates: list[Candidate]) -> list[dict[str, Any]]:
    """Every linear probe, the deepest fine-tuning of each kind of backbone, and a ResNet from scratch."""

    def point(candidate: Candidate, freeze: float) -> dict[str, Any]:
        return {"model": candidate.model, "image_size": candidate.image_size, "freeze": freeze}

    probes = [point(each, 1) for each in candidates if 1 in each.freeze]
    deepest_first = sorted((each for each in candidates if each.freeze[-1] < 1), key=lambda each: each.freeze[-1])
    resnets, dinov2s = ([each for each in deepest_first if (each.model == RESNET18) is kind] for kind in (True, False))
    tuned = [point(each, each.freeze[-1]) for each in (*resnets, *dinov2s[:1])]
    sizes = scratch_sizes(work)[:1] if candidates else scratch_sizes(work)
    return [*probes, *tuned, *({"model": _SCRATCH, "image_size": size} for size in sizes)]


def model_lines(work: Workload, candidates: list[Candidate], *, is_multi_label: bool, refits: bool) -> list[str]:
    if not candidates:
        return [setting("  model", _SCRATCH), setting("  image_size", scratch_sizes(work)), *_scratch_lines(work)]

    models = list(dict.fromkeys(each.model for each in candidates))
    sizes = {model: [each.image_size for each in candidates if each.model == model] for model in models}
    sizes[_SCRATCH] = scratch_sizes(work)
    depths = [
        {"values": list(each.freeze), "when": f'model == "{each.model}" and image_size == {each.image_size}'}
        for each in candidates
        if each.freeze != (1,)
    ]
    lines = [
        setting("  model", list(sizes)),
        *cases("  image_size", [{"values": values, "when": f'model == "{model}"'} for model, values in sizes.items()]),
        *_scratch_lines(work),
        "  " + comment("From published weights. With `freeze: 1` only the head is fitted, to cached features."),
        setting("  pretrained", True),
        *(cases("  freeze", [*depths, {"value": 1}]) if depths else [setting("  freeze", 1)]),
        setting(
            "  fit_head", {"value": True, "when": "freeze > 0" + f' or model == "{RESNET18}"' * (RESNET18 in models)}
        ),
    ]
    if any(1 in each.freeze for each in candidates) and not is_multi_label:
        lines.append(setting("  head", {"value": "ridge", "when": "freeze == 1"}))
    if any(1 in each.freeze for each in candidates) and refits:
        lines.append(setting("  refit_head", {"value": True, "when": "freeze == 1"}, "with the validation images too"))
    if models != [RESNET18]:
        lines.append(setting("  features", {"value": "multi_layer", "when": "freeze == 1"}))
    return lines


def _scratch_lines(work: Workload) -> list[str]:
    def by_size(name: str, small: dict[str, Any], large: dict[str, Any]) -> list[str]:
        if len(scratch_sizes(work)) == 1:
            return [setting(name, small.get("value", small))]
        return cases(name, [{**small, "when": f"image_size == {_SMALL_SCRATCH_SIZE}"}, large])

    def widths(*values: int) -> dict[str, Any]:
        return {"values": [32, 48, 64], "start": 48} if on_gpu else {"values": list(values), "start": values[1]}

    on_gpu = work.hardware.has_gpu
    blocks = 2 if on_gpu else 1
    return [
        "  " + comment("From scratch"),
        *by_size("  layers", {"value": [blocks] * 3}, {"value": [blocks] * 4}),
        *by_size("  layout", {"value": "small"}, {"value": "imagenet"}),
        *by_size("  width", widths(8, 16, 24), widths(16, 24, 32)),
    ]


def training_lines(work: Workload, candidates: list[Candidate], resize: str) -> list[str]:
    tuned = {each.model for each in candidates if each.freeze[-1] < 1}
    has_whole_dinov2 = any(each.freeze[-1] == 0 and each.model != RESNET18 for each in candidates)
    trains = {"when": f"{_IS_SCRATCH} or freeze < 1"} if candidates else {}
    from_scratch, tunes = {"when": _IS_SCRATCH} if candidates else {}, {"when": "freeze < 1"}

    def log_range(low: float, start: float, high: float, when: dict[str, str]) -> dict[str, Any]:
        return {"min": low, "max": high, "log": True, "start": start, **when}

    def choice(*values: Any, when: dict[str, str]) -> dict[str, Any]:
        return {"values": list(values), "start": values[0], **when}

    rates = [log_range(3e-3, 1e-2, 3e-2, from_scratch)]
    rates += [log_range(1e-4, 1e-3, 3e-3, {"when": "fit_head == true and freeze < 1"})] * bool(tuned)
    rates += [log_range(1e-3, 3e-3, 1e-2, tunes)] * has_whole_dinov2
    moves = ("shrink", "none") if work.counts["train"] < _FEWEST_IMAGES_WITHOUT_AUGMENTATION else ("none", "shrink")
    augmentations = [choice(*moves, when=from_scratch)]
    augmentations += [choice("none", "shrink", when=tunes)] * bool(tuned and work.has_thumbnails)
    lines = [
        "  " + comment("Training by gradient descent"),
        setting("  optimizer", {"value": "muon", **from_scratch} if candidates else "muon"),
        *cases("  lr", rates),
        setting("  weight_decay", log_range(1e-2, 0.1, 0.5, trains)),
        *cases("  augmentation", augmentations),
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
    if has_whole_dinov2:
        lines.append(setting("  patch_dropout", choice(PATCH_DROPOUT, 0, when={"when": "freeze == 0"})))
    if tuned and not work.has_thumbnails and resize == "crop":  # Otherwise the edges may matter.
        # A frozen part's output can be cached only for unchanged images.
        crop_scales = [choice(0.5, 1, when={"when": "freeze == 0"}), choice(1, 0.5, when=tunes)]
        lines += cases("  crop_scale", crop_scales)
    if tuned and not work.has_thumbnails:
        lines.append(setting("  color_jitter", choice(0, 0.2, when=tunes)))
    return lines
