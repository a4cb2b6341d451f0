"""`hpo refit`: the sweep of one trial that trains a winner's settings on all the labelled images."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpo.config.document import Document
from hpo.config.settings import parse_settings
from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.core.hyperparameter import Config
from hpo.core.trial import Trial, TrialState
from hpo.datasets.loading import load
from hpo.datasets.opening import open_source
from hpo.datasets.source import ProgressCallback
from hpo.datasets.sources import detect_and_list
from hpo.inference.model_folder import StoredModel
from hpo.models.card import builder_file
from hpo.storage.records import SweepRecord
from hpo.training.hyperparameters import AUTO_WARMUP_STEPS

_LONGEST_NAME = 40


def refit_document(
    name: str,
    sweep: SweepRecord,
    winner: Trial,
    model: StoredModel,
    *,
    epochs: int | None,
    images: Path | None,
    overrides: Sequence[str],
    progress: ProgressCallback,
    warn: Callable[[str], None],
) -> Document:
    """The sweep file of the refit. Its name follows from all that decides its weights, so the same refit resumes.

    Args:
        name: That of the `sweep` which the `winner` has won, with the weights of `model`.
        images: Other images than the sweep's, in any layout.
    """
    settings, card = sweep.settings, model.card
    assert settings.data is not None
    data = settings.data.model_dump(exclude_defaults=True, exclude={"duplicates", "folds"})
    if pattern := sweep.task.details.get("group_pattern"):
        data["groups"] = [pattern]
    if images is not None:
        data = {"path": str(images), **({"multi_label": True} if card.thresholds else {})}
        data |= settings.data.model_dump(exclude_defaults=True, include={"class_names", "levels", "bands"})
    data |= {"image_size": card.decoded_size or card.image_size, "channels": card.channels, "resize": card.resize}
    uri = None if os.environ.get("MLFLOW_TRACKING_URI") else settings.tracking.uri
    content: dict[str, Any] = {
        "name": "refit",
        "refit": {"of": name, "thresholds": dict(zip(card.classes, card.thresholds or (), strict=False))},
        "data": data,
        "budget": {"trials": 1},
        **settings.model_dump(include={"compile", "cuda_graphs", "checkpoint_interval"}),
        "resources": settings.resources.model_dump() | {"max_concurrent": 1},
        "search": {"sampler": "random", "early_stopping": "none", "seed": settings.search.seed},
        # The ledger keeps no credentials, so MLFLOW_TRACKING_URI goes first.
        "tracking": settings.tracking.model_dump(by_alias=True) | {"uri": uri},
        "parameters": {key: {"value": value} for key, value in _config(sweep, winner, model, epochs).items()},
    }
    if card.temperature != 1:
        content["refit"]["temperature"] = card.temperature
    document = Document(content, f"The refit of {name}", Path(sweep.task.details.get("sweep_file_folder", Path.cwd())))
    for assignment in overrides:
        document.override(assignment)
    given = parse_settings(document).data
    assert given is not None
    if images is not None:
        given, _ = detect_and_list(given, warn)
        content["data"] = given.model_dump(exclude_defaults=True)
    with document.blame("data"):
        source = open_source(given, document.folder)
        if source.path and not source.path.exists():
            raise InputError(f"The sweep's images are not at {source.path}. Say where they are with --data.")
        keeps_uncropped = winner.config.get("crop_scale", 1) < 1  # As the run will, so that it finds them cached.
        fingerprint = load(replace(source, train_on_all=True, keep_uncropped=keeps_uncropped), progress).fingerprint
    if not document.is_overridden(("name",)):
        weights = digest(fingerprint, content["parameters"], content["search"], content["refit"])
        content["name"] = f"{name[:_LONGEST_NAME]}-refit-{weights[:6]}"
    content["refit"]["fills_patches"] = sweep.task.details.get("fills_patches", False)
    return document


def _config(sweep: SweepRecord, winner: Trial, model: StoredModel, epochs: int | None) -> Config:
    config: dict[str, Any] = {name: value for name, value in winner.config.items() if value is not None}
    if "mlp_dim" in config:
        config.pop("mlp_ratio", None)
    if model.code and (file := builder_file(config["model"])):  # The file itself may have been edited since.
        config["model"] = f"{model.code.folders[0].resolve() / file.name}:{config['model'].rpartition(':')[2]}"
    best = sweep.metric.best_result(winner.history)
    assert best is not None
    if winner.has_auto_epochs:
        steps = max(1, sweep.task.details.get("training_images", 0) / config["batch_size"])
        as_with_auto = {"weight_averaging": True, "warmup_epochs": min(1, AUTO_WARMUP_STEPS / steps)}
        config = as_with_auto | config | {"schedule": "constant"}
    is_in_full = winner.state is TrialState.COMPLETED and not winner.has_auto_epochs
    own_epochs = winner.epochs if is_in_full else math.ceil(best.epoch)
    return config | {"epochs": 1 if winner.is_single_pass else epochs or own_epochs}
