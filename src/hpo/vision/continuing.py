"""Which image trials `hpo add --from` can continue, and under which changes."""

from hpo.config.space import Defaults
from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.core.trial import Trial
from hpo.models.architectures import leaves_the_network_as_it_is


def require_continuable(parent: Trial, changes: Config, defaults: Defaults, *, has_folds: bool) -> None:
    config, without = parent.config, "or leave out the trial to continue from"
    if has_folds or config.get("refit_head"):
        raise InputError(
            f"Trial {parent.number} has learnt from images that the new trial would be validated on, because of "
            f"{'data.folds' if has_folds else 'refit_head'}. Choose another, {without}."
        )
    of_training = {name for group, own in defaults.items() if not group.startswith("model ") for name in own}
    for name in (name for name, value in changes.items() if config.get(name) != value):
        is_training = name in of_training or leaves_the_network_as_it_is(name)
        if name in ("model", "image_size") or not is_training:
            raise InputError(f"The weights of trial {parent.number} do not fit another {name}. Keep it, {without}.")
    # Frozen layers are taken to have their published weights, and their features are cached as such.
    freeze = changes.get("freeze", config.get("freeze", 0))
    if freeze > config.get("freeze", 0):
        raise InputError(
            f"Trial {parent.number} has trained layers that this would freeze. Keep `freeze`, or lower it."
        )
    if freeze == 1 and changes.get("fit_head", config.get("fit_head")):
        raise InputError(f"A fitted head is solved anew, whatever it starts from. Lower `freeze`, {without}.")
