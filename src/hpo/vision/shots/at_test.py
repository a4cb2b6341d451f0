"""Finds the test images of which a model has seen another shot, for a set that was split without that search.

It uses the features that the model's own head reads. The test computes those anyway, and a probe has cached the rest.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpo.core.job import Job
from hpo.training.evaluation import Outputs, evaluation_order
from hpo.training.fitted_head import head_features, stratified_order
from hpo.training.frozen_features import CPU_BATCH_SIZE
from hpo.training.hyperparameters import is_linear_probe
from hpo.training.inputs import Pixels, predict
from hpo.training.model import Model
from hpo.vision.shots.neighbours import have_other_shots

_MOST_FEATURES = 1_024


class PixelsToFeatures(Pixels):
    """Inputs whose `forward` gives each image's logits, followed by what the network's last linear layer read."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.forward = self._logits_and_features

    def _logits_and_features(self, images: Tensor) -> Tensor:
        network, read = self._model.network, list[Tensor]()

        def keep_latest(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            read[:] = [each.flatten(1) for each in arguments if each.ndim > 1 and len(each) == len(images)]

        with ExitStack() as hooks:
            for layer in network.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(keep_latest))
            logits = network(images).float()
        # A user's network may have no linear layer, and then its logits have to do.
        return torch.cat([logits, _narrowed(read[0] if read else logits)], dim=1)


def _narrowed(features: Tensor) -> Tensor:
    """Averages neighbouring features, so that those of all the images fit in memory however wide the layer is."""
    return F.avg_pool1d(features.float()[:, None], math.ceil(features.shape[1] / _MOST_FEATURES))[:, 0]


def without_seen_shots(
    job: Job, model: Model, outputs: Outputs, is_out_of_time: Callable[[], bool]
) -> tuple[Outputs, dict[str, Any]]:
    """Takes the outputs of `PixelsToFeatures`, and returns the logits of the images that are to be scored.

    Also returns the details for the test: the `rows` that have another shot, whether they are `left_out`, as they are
    unless none would remain, and whether the search `is_complete`.
    """
    classes, seen = len(model.card.classes), _seen_rows(job, model)
    features = [outputs.logits[:, classes:].cpu()]
    # Half of the time that is left, so that there is some for comparing.
    until = (time.time() + job.deadline.test_cut_at) / 2 if job.deadline else math.inf
    for batch in _features_of(model, seen):
        features.append(batch.cpu())
        if is_out_of_time() or time.time() >= until:
            break
    compared, pixels = seen[: sum(map(len, features[1:]))], model.loader.images.pixels
    found = have_other_shots(torch.cat(features), pixels, outputs.rows.numpy(), compared.numpy(), is_out_of_time)
    has_shot = torch.tensor(found + [False] * (len(outputs.rows) - len(found)))
    details = {
        "rows": outputs.rows[has_shot].tolist(),
        "left_out": not has_shot.all(),
        "is_complete": len(compared) == len(seen) and len(found) == len(outputs.rows),
    }
    kept = ~has_shot if details["left_out"] else torch.ones_like(has_shot)
    return Outputs(outputs.rows[kept], outputs.logits[kept, :classes], outputs.labels[kept], outputs.cut_short), details


def _seen_rows(job: Job, model: Model) -> Tensor:
    """The rows that trained or validated a trial's best weights. Only a probe is known to have seen just a part."""
    best = job.objectives[0].best_checkpoint(job.history)
    assert best is not None
    train = stratified_order(model.loader.images)
    if is_linear_probe(model.config):
        train = train[: round(best.epoch * math.ceil(len(train) / CPU_BATCH_SIZE)) * CPU_BATCH_SIZE]
    return torch.cat([train, evaluation_order(model.loader, "val", shuffle=True)[: best.sample_size]])


def _features_of(model: Model, rows: Tensor) -> Iterator[Tensor]:
    if is_linear_probe(model.config):
        frozen = head_features(model)
        return (_narrowed(frozen.take(some)[0]) for some in rows.split(frozen.batch_size))
    batches = predict(model, PixelsToFeatures(model), rows, model.dtype)
    return (outputs[:, len(model.card.classes) :] for _, outputs in batches)
