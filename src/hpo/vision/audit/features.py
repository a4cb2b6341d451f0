"""Computes the features that an audit needs, or finds them where a sweep has cached them."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hpo.config.settings import Settings
from hpo.core.hyperparameter import defaults_of
from hpo.datasets.arrays import Rows
from hpo.datasets.image_set import ImageSet
from hpo.datasets.source import ProgressCallback
from hpo.devices.setup import best_device
from hpo.models.backbones.catalogue import DINOV2_BASE, DINOV2_LARGE, DINOV2_SMALL
from hpo.models.card import ModelAssets
from hpo.training.batch_loader import BatchLoader
from hpo.training.fitted_head import head_features
from hpo.training.hyperparameters import TRAINING
from hpo.training.model import Model
from hpo.vision.model_factory import ModelFactory
from hpo.vision.starter.candidates import LARGEST_THUMBNAIL

_THUMBNAIL_SIZE, _PHOTO_SIZE = 84, 168


def backbone_features(
    images: ImageSet, rows: Rows, settings: Settings, progress: ProgressCallback, note: Callable[[str], None]
) -> Tensor:
    """Those of the last DINOv2 probe that the sweep file lists, as a starter file does, or else of DINOv2-small.

    Raises:
        HubError: The weights are not cached, and cannot be downloaded.
    """
    probe = {
        "model": DINOV2_SMALL,
        "image_size": _PHOTO_SIZE if images.image_size > LARGEST_THUMBNAIL else _THUMBNAIL_SIZE,
    }
    for point in settings.search.points_to_evaluate:
        if point.get("model") in (DINOV2_SMALL, DINOV2_BASE, DINOV2_LARGE) and point.get("freeze") == 1:
            probe = {name: point.get(name, value) for name, value in probe.items()}
    factory, model = ModelFactory(images, ModelAssets(), Path()), str(probe["model"])
    config = defaults_of(TRAINING) | defaults_of(factory.describe(model)) | probe
    config |= {"freeze": 1, "features": "pooled"}
    factory.fetch_pretrained([(model, None)], note)
    frozen = head_features(Model(factory.card(config), factory.assets, BatchLoader(images, best_device()), seed=0))
    wanted = torch.from_numpy(rows)
    frozen.expect([wanted])
    parts = []
    for position in progress(range(len(rows)), len(rows), "Computing features"):
        if position % frozen.batch_size == 0:
            parts.append(frozen.take(wanted[position : position + frozen.batch_size])[0].cpu())
    return torch.cat(parts)
