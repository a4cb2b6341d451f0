"""Fits a starter file's candidates to the sweep's `limits`, by measuring each as an ONNX file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hpo.config.settings import Limits
from hpo.core.errors import InputError
from hpo.core.hyperparameter import defaults_of
from hpo.datasets.source import Annotations
from hpo.models.architectures import DINOV2, declarations_of, is_backbone
from hpo.models.backbones import published
from hpo.models.backbones.catalogue import MOBILENET_LARGE, MOBILENET_SMALL, RESNET18, STARTER_BACKBONES, VIT_TINY
from hpo.models.card import DEFAULT_THRESHOLD, ModelAssets, ModelCard
from hpo.models.network import measure
from hpo.vision.limits import Footprints
from hpo.vision.starter.candidates import PROBE_SIZES, Candidate, Workload, choose_candidates, compact_candidate
from hpo.vision.starter.search_space import smallest_scratch_network


@dataclass(frozen=True)
class _Networks:
    """Makes the cards that the sweep's trials will have, so that their measurements serve the run too."""

    classes: list[str]
    channels: int
    is_multi_label: bool
    footprints: Footprints

    def card(self, model: str, image_size: int, **parameters: Any) -> ModelCard:
        config = defaults_of(declarations_of(model)) | {"model": model}
        thresholds = [DEFAULT_THRESHOLD] * len(self.classes) if self.is_multi_label else None
        mean, std, architecture = [0.5] * self.channels, [0.25] * self.channels, None
        if is_backbone(model):
            backbone = published.describe(model, None, Path())
            mean, std, architecture = backbone.mean, backbone.std, backbone.architecture
            config |= defaults_of(DINOV2) if architecture else {}
        card = ModelCard(config | parameters, self.classes, image_size, self.channels, mean, std)
        return replace(card, architecture=architecture, thresholds=thresholds)

    def broken_limit(self, card: ModelCard) -> str | None:
        return self.footprints.broken_limit(card, partial(measure, card, ModelAssets()))

    def largest_size(self, model: str, sizes: Sequence[int], **parameters: Any) -> int | None:
        """The largest of the sorted `sizes` that meets the limits. A size that is too slow shows which to try next."""
        limits = self.footprints.limits
        while sizes:
            card = self.card(model, sizes[-1], **parameters)
            if self.broken_limit(card) is None:
                return sizes[-1]
            if measure(card, ModelAssets(), "num_parameters") / 1e6 > (limits.size or math.inf):
                return None
            footprint = self.footprints.of(card)
            if footprint.size_mb > (limits.size or math.inf) or limits.latency is None:
                return None
            fitting = sizes[-1] * math.sqrt(limits.latency / footprint.latency_ms)
            sizes = [size for size in sizes if size <= fitting]
        return None


def within_limits(
    work: Workload,
    limits: Limits,
    annotations: Annotations,
    channels: int,
    is_available: Callable[[str], bool],
    note: Callable[[str], None],
) -> list[Candidate]:
    """Shrinks or drops the usual candidates that are over the limits. If that hits the first, compact backbones join.

    Each keeps one size for fine-tuning, since every further one would have to be measured.
    """
    footprints = Footprints(limits, ModelAssets(), note)
    networks = _Networks(annotations.classes, channels, annotations.labels.ndim > 1, footprints)
    if reason := networks.broken_limit(networks.card(**smallest_scratch_network(work))):
        raise InputError(
            f"No model can meet the limits. The smallest that hpo would try is a small one from scratch: {reason}."
        )

    def fitted(wanted: Candidate) -> Candidate | None:
        model, probe_size = wanted.model, wanted.probe_size
        if probe_size:
            sizes = [size for size in PROBE_SIZES[model] if size <= probe_size]
            probe_size = networks.largest_size(model, sizes, **({"features": "pooled"} if "dinov2" in model else {}))
            if probe_size is None:
                return None
        tuned_size = networks.largest_size(model, [each for each in wanted.tuned_sizes if each <= (probe_size or each)])
        return Candidate(model, probe_size, (tuned_size,) if tuned_size else ()) if probe_size or tuned_size else None

    def may_fit(model: str) -> bool:
        """In int8, a file has a quarter of its size. One that is too large even so is not downloaded."""
        return STARTER_BACKBONES[model].megabytes / 4 <= (limits.size or math.inf) and is_available(model)

    usual = choose_candidates(work, lambda model: model != RESNET18 and may_fit(model))
    kept = list(filter(None, map(fitted, usual)))
    if kept and kept[0].probe_size == usual[0].probe_size and not work.has_thumbnails:
        return kept
    for alternatives in ((VIT_TINY,), (MOBILENET_LARGE, MOBILENET_SMALL)):
        fitting = (fitted(compact_candidate(work, model, work.usable_seconds)) for model in alternatives)
        if compact := next((each for each in fitting if each and is_available(each.model)), None):
            kept.append(compact)
    return kept
