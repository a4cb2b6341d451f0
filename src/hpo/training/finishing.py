"""Makes a learner's best weights into a model to keep: calibrated, and able to tell unfamiliar images."""

from torch import Tensor

from hpo.inference.calibration import calibrated, fit_temperature
from hpo.inference.familiarity import FEWEST_IMAGES, Familiarity, Neighbourhood, pixel_statistics
from hpo.models.card import FAMILIARITY, VALIDATED, ModelCard
from hpo.training.evaluation import Outputs, compute_outputs
from hpo.training.fitted_head import Refit, stratified_order
from hpo.training.learner import Learner

_MOST_KNOWN_IMAGES, _FEWEST_KNOWN_IMAGES = 1_000, 128


def finish_model(learner: Learner, val: Outputs | None, refit: Refit | None) -> tuple[dict[str, Tensor], ModelCard]:
    """The tensors and the card of a weights file, for a learner that is `predicting` and has just been validated."""
    model = learner.model
    tensors, card = dict(model.weights()), model.card
    if val is not None:
        card = calibrated(card, fit_temperature(val.logits, val.labels))
    if refit is not None:
        tensors |= {VALIDATED + name: tensor for name, tensor in refit.validated_weights.items()}
    if familiarity := _familiarity(learner, val):
        tensors |= {FAMILIARITY + name: tensor for name, tensor in familiarity.tensors().items()}
    return tensors, card


def _familiarity(learner: Learner, val: Outputs | None) -> Familiarity | None:
    model, loader = learner.model, learner.model.loader
    if val is None:
        val = compute_outputs(
            model, learner.inputs, stratified_order(loader.images)[:_FEWEST_KNOWN_IMAGES], model.dtype
        )
    assert val.features is not None
    rows = val.rows[:_MOST_KNOWN_IMAGES]
    groups = loader.groups_of(rows).cpu()
    if len(groups.unique()) < FEWEST_IMAGES:
        return None
    statistics = pixel_statistics(loader.batch(rows).cpu())
    return Familiarity(
        Neighbourhood.around(val.features[: len(rows)].cpu(), groups), Neighbourhood.around(statistics, groups)
    )
