"""The first trials and the `parameters` of a starter sweep file, for the backbones that its time allows."""

from typing import Any

from hpo.config.yaml_lines import cases, comment, setting
from hpo.models.architectures import MOST_KERNEL_CENTRES
from hpo.models.backbones.catalogue import MOBILENET_LARGE, MOBILENET_SMALL, RESNET18, VIT_TINY
from hpo.vision.starter.candidates import FROZEN_FRACTION, Candidate, Workload

_MAX_SIZE_FOR_SMALL_STEM = 40
"""Images larger than this many pixels a side get ResNet's ImageNet stem, whose 4x downsampling suits a CPU."""
_SMALL_SCRATCH_SIZE = 28
_FEWEST_IMAGES_WITHOUT_AUGMENTATION = 10_000
"""On fewer, a small network takes so many epochs that it would learn unchanged images by heart."""
_WARMUP_STEPS, _CPU_FINE_TUNING_BATCH_SIZE = 10, 16
"""On a CPU, a DINOv2 gets a few hundred steps at most, so it needs small batches and has no time for a long warm-up."""
_CONVOLUTIONAL = (RESNET18, MOBILENET_LARGE, MOBILENET_SMALL)
_BACKBONE_RATES = {
    RESNET18: (2e-5, 1e-4, 5e-4),
    VIT_TINY: (3e-5, 1.5e-4, 5e-4),
    **dict.fromkeys((MOBILENET_LARGE, MOBILENET_SMALL), (2e-4, 1e-3, 3e-3)),
}
"""The lowest, the first and the highest `backbone_lr` of each backbone that is no DINOv2."""
_SCRATCH = "resnet"
_IS_SCRATCH = f'model == "{_SCRATCH}"'


def _batch_size(work: Workload) -> int:
    if work.counts["train"] < 5_000:
        return 16 if work.counts["train"] < 500 else 32
    return 128 if work.hardware.has_gpu else 64 if work.has_thumbnails else 32


def scratch_sizes(work: Workload) -> list[int]:
    """Smallest first. Drawings and scans often need no more than that, and its epochs are cheap."""
    largest = min(work.natural_size, 128 if work.hardware.has_gpu else 96 if work.counts["train"] <= 2_000 else 64)
    sizes = [largest] if largest <= _MAX_SIZE_FOR_SMALL_STEM else [_SMALL_SCRATCH_SIZE, largest]
    return sizes[:1] if work.has_limits else sizes


def smallest_scratch_network(work: Workload) -> dict[str, Any]:
    """The only one under `limits`, where each further architecture would have to be measured."""
    return {"model": _SCRATCH, "image_size": scratch_sizes(work)[0], "layers": [1] * 3, "layout": "small", "width": 16}


def first_points(work: Workload, candidates: list[Candidate]) -> list[dict[str, Any]]:
    """Every linear probe, then each backbone's largest fine-tuning, and a ResNet from scratch."""
    probes = [
        {"model": each.model, "image_size": each.probe_size, "freeze": 1} for each in candidates if each.probe_size
    ]
    tuned = [
        {"model": each.model, "image_size": each.tuned_sizes[-1], "freeze": FROZEN_FRACTION}
        for each in candidates
        if each.tuned_sizes
    ]
    sizes = scratch_sizes(work)[:1] if candidates else scratch_sizes(work)
    return [*probes, *tuned, *({"model": _SCRATCH, "image_size": size} for size in sizes)]


def model_lines(work: Workload, candidates: list[Candidate], *, is_multi_label: bool, refits: bool) -> list[str]:
    if not candidates:
        return [setting("  model", _SCRATCH), setting("  image_size", scratch_sizes(work)), *_scratch_lines(work)]

    models, depths, sizes = [each.model for each in candidates], [], []
    for each in candidates:
        is_model = f'model == "{each.model}"'
        frozen = [1] * bool(each.probe_size) + [FROZEN_FRACTION, 0] * bool(each.tuned_sizes)
        depths.append({"values": frozen, "when": is_model})
        if each.probe_size:
            sizes.append({"value": each.probe_size, "when": f"{is_model} and freeze == 1"})
        if each.tuned_sizes:  # The largest, and those of about three quarters and half of its cost.
            sizes.append({"values": sorted(each.tuned_sizes[::-2][:3]), "when": f"{is_model} and freeze < 1"})
    fits_head = "freeze == 1" + f' or model == "{RESNET18}"' * (RESNET18 in models)
    lines = [
        setting("  model", [*models, _SCRATCH]),
        *cases("  image_size", [*sizes, {"values": scratch_sizes(work), "when": _IS_SCRATCH}]),
        *_scratch_lines(work),
        "  " + comment("From published weights. With `freeze: 1` only the head is fitted, to cached features."),
        setting("  pretrained", True),
        *cases("  freeze", depths),
        setting("  fit_head", {"value": True, "when": fits_head}),
    ]
    has_probe = any(each.probe_size for each in candidates)
    if has_probe and not is_multi_label:
        # A kernel head holds the features of every image, which may weigh more than the backbone.
        has_room = work.counts["train"] + work.counts["val"] <= MOST_KERNEL_CENTRES and not work.has_limits
        head = "kernel" if has_room else "ridge"
        lines.append(setting("  head", {"value": head, "when": "freeze == 1"}))
    if has_probe and refits:
        lines.append(setting("  refit_head", {"value": True, "when": "freeze == 1"}, "with the validation images too"))
    if any("dinov2" in model for model in models):
        lines.append(setting("  features", {"value": "pooled", "when": "freeze == 1"}))
    return lines


def _scratch_lines(work: Workload) -> list[str]:
    def by_size(name: str, small: dict[str, Any], large: dict[str, Any]) -> list[str]:
        if len(scratch_sizes(work)) == 1:
            return [setting(name, small.get("value", small))]
        return cases(name, [{**small, "when": f"image_size == {_SMALL_SCRATCH_SIZE}"}, large])

    def widths(*values: int) -> dict[str, Any]:
        return {"values": [32, 48, 64], "start": 48} if on_gpu else {"values": list(values), "start": values[1]}

    if work.has_limits:
        network = smallest_scratch_network(work)
        lines = (setting(f"  {name}", {"value": network[name]}) for name in ("layers", "layout", "width"))
        return ["  " + comment("From scratch"), *lines]
    on_gpu = work.hardware.has_gpu
    blocks = 2 if on_gpu else 1
    return [
        "  " + comment("From scratch"),
        *by_size("  layers", {"value": [blocks] * 3}, {"value": [blocks] * 4}),
        *by_size("  layout", {"value": "small"}, {"value": "imagenet"}),
        *by_size("  width", widths(8, 16, 24), widths(16, 24, 32)),
    ]


def _batch_lines(work: Workload, trains: dict[str, str], tunes_transformer: dict[str, str] | None) -> list[str]:
    usual = _batch_size(work)
    if work.hardware.has_gpu:
        return [setting("  batch_size", {"values": [usual, 2 * usual, 4 * usual], "start": usual, **trains})]
    if tunes_transformer is None:
        return [setting("  batch_size", usual)]
    warmup_epochs = float(f"{min(1, _WARMUP_STEPS * _CPU_FINE_TUNING_BATCH_SIZE / work.counts['train']):.2g}")
    return [
        *cases("  batch_size", [{"value": _CPU_FINE_TUNING_BATCH_SIZE, **tunes_transformer}, {"value": usual}]),
        setting("  warmup_epochs", {"value": warmup_epochs, **tunes_transformer}),
    ]


def training_lines(work: Workload, candidates: list[Candidate], resize: str) -> list[str]:
    tuned = {each.model for each in candidates if each.tuned_sizes}
    convolutional = [model for model in _CONVOLUTIONAL if model in tuned]
    has_transformer = len(tuned) > len(convolutional)
    tunes_transformer = {"when": "freeze < 1" + "".join(f' and model != "{model}"' for model in convolutional)}
    trains = {"when": f"{_IS_SCRATCH} or freeze < 1"} if candidates else {}
    from_scratch, tunes = {"when": _IS_SCRATCH} if candidates else {}, {"when": "freeze < 1"}

    def log_range(low: float, start: float, high: float, when: dict[str, str]) -> dict[str, Any]:
        return {"min": low, "max": high, "log": True, "start": start, **when}

    def choice(*values: Any, when: dict[str, str]) -> dict[str, Any]:
        return {"values": list(values), "start": values[0], **when}

    rates = [log_range(3e-3, 1e-2, 3e-2, from_scratch)]
    rates += [log_range(1e-4, 1e-3, 3e-3, tunes)] * bool(tuned)
    moves = ("shrink", "none") if work.counts["train"] < _FEWEST_IMAGES_WITHOUT_AUGMENTATION else ("none", "shrink")
    augmentations = [choice(*moves, when=from_scratch)]
    augmentations += [choice("none", "shrink", when=tunes)] * bool(tuned and work.has_thumbnails)
    lines = [
        "  " + comment("Training by gradient descent"),
        setting("  optimizer", {"value": "muon", **from_scratch} if candidates else "muon"),
        *_batch_lines(work, trains, tunes_transformer if has_transformer else None),
        *cases("  lr", rates),
        setting("  weight_decay", log_range(1e-2, 0.1, 0.5, trains)),
        *cases("  augmentation", augmentations),
        setting("  hflip", choice(False, True, when=trains), "for views from above, add `vflip` and `rot90`"),
    ]
    if tuned:
        own_rates = _BACKBONE_RATES | ({RESNET18: (1e-4, 5e-4, 2e-3)} if work.has_thumbnails else {})
        rates = [
            log_range(*bounds, {"when": f'freeze < 1 and model == "{model}"'})
            for model, bounds in own_rates.items()
            if model in tuned
        ]
        rates += [log_range(1e-5, 5e-5, 2e-4, tunes)] * bool(tuned - own_rates.keys())
        lines += [
            *cases("  backbone_lr", rates),
            setting("  layer_decay", choice(1, 0.8, when=tunes)),
            setting("  drop_path", choice(0, 0.1, when=tunes)),
        ]
    if tuned and not work.has_thumbnails and resize == "crop":  # Otherwise the edges may matter.
        # A frozen part's output can be cached only for unchanged images.
        crop_scales = [choice(0.5, 1, when={"when": "freeze == 0"}), choice(1, 0.5, when=tunes)]
        lines += cases("  crop_scale", crop_scales)
    if tuned and not work.has_thumbnails:
        lines.append(setting("  color_jitter", choice(0, 0.2, when=tunes)))
    return lines
