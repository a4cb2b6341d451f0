"""Makes a learner's best weights into a model to keep: calibrated, and able to tell unfamiliar images."""

from functools import lru_cache

import torch
from torch import Tensor

from hpo.inference.calibration import calibrated, fit_temperature
from hpo.inference.familiarity import (
    Familiarity,
    Neighbourhood,
    feature_neighbourhood,
    pixel_neighbourhood,
    pixel_statistics,
)
from hpo.models.card import CROSS_VALIDATED, FAMILIARITY, VALIDATED, ModelCard
from hpo.training.batch_loader import BatchLoader
from hpo.training.evaluation import Outputs, evaluation_order
from hpo.training.fitted_head import Refit, stratified_order
from hpo.training.learner import Learner

_MOST_KNOWN_IMAGES = 1_000


def finish_model(learner: Learner, val: Outputs | None, refit: Refit | None) -> tuple[dict[str, Tensor], ModelCard]:
    """The tensors and the card of a weights file, for a learner that is `predicting` and has just been validated."""
    model = learner.model
    tensors, card = dict(model.weights()), model.card
    if val is not None:
        unseen = _held_out_validation(refit.cross_validated, val) if refit and refit.cross_validated else val
        card = calibrated(card, fit_temperature(unseen.logits, unseen.labels))
    if refit is not None:
        tensors |= {VALIDATED + name: tensor for name, tensor in refit.validated_weights.items()}
    if refit is not None and refit.cross_validated:
        tensors |= {CROSS_VALIDATED + name: getattr(refit.cross_validated, name) for name in ("rows", "logits")}
    familiarity = Familiarity(
        _known_pixels(model.loader), _known_features(learner, val) if learner.milestones else None
    )
    return tensors | {FAMILIARITY + name: tensor for name, tensor in familiarity.tensors().items()}, card


def _held_out_validation(cross_validated: Outputs, val: Outputs) -> Outputs:
    """What the refitted head, which is the one to keep, makes of each validation image if it is fitted without it.

    The training images are left out, since they may be more alike among themselves than new images are to them.
    """
    is_val = torch.isin(cross_validated.rows, val.rows)
    return Outputs(cross_validated.rows[is_val], cross_validated.logits[is_val], cross_validated.labels[is_val])


@lru_cache(maxsize=1)
def _known_pixels(loader: BatchLoader) -> Neighbourhood | None:
    """The same for every trial of a worker."""
    val = evaluation_order(loader, "val", shuffle=True)[: _MOST_KNOWN_IMAGES // 3]
    rows = torch.cat([val, stratified_order(loader.images)])[:_MOST_KNOWN_IMAGES]
    statistics = torch.cat([pixel_statistics(loader.batch(some).cpu()) for some in rows.split(64)])
    return pixel_neighbourhood(statistics, loader.groups_of(rows).cpu())


def _known_features(probe: Learner, val: Outputs | None) -> Neighbourhood | None:
    """Those of images that a linear probe has read, and so has at hand."""
    loader, half = probe.model.loader, _MOST_KNOWN_IMAGES // 2
    trained = stratified_order(loader.images)
    rows = trained[: min(half, round(len(trained) * probe.step / probe.steps_per_epoch))]
    rows = rows if val is None else torch.cat([val.rows[:half], rows])
    return feature_neighbourhood(probe.inputs.take(rows)[0].cpu(), loader.groups_of(rows).cpu())
