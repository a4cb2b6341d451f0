"""The hyperparameters of an image sweep's models and optimizers, with their rules, as the search space reads them."""

from collections.abc import Callable
from functools import partial

from hpo.config.building import possible_values
from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.hyperparameter import Config, Declarations
from hpo.core.task import ParameterSchema
from hpo.models.architectures import FAMILIES, TIMM, broken_rule
from hpo.vision.hyperparameters import OPTIMIZERS, TRAINING


def parameter_schema(
    document: Document,
    settings: Settings,
    *,
    describe: Callable[[str], Declarations],
    image_size: int,
    measure: Callable[[Config, str], int],
) -> ParameterSchema:
    """The hyperparameters of the models and optimizers that this sweep file names.

    Args:
        describe: Gives the hyperparameters of a model.
        measure: Gives a configuration's `num_parameters` or `flops`.
    """
    with document.blame("parameters", "model"):
        models = {model: describe(model) for model in possible_values(document, settings, TRAINING["model"])}
    optimizers = {name: OPTIMIZERS[name] for name in possible_values(document, settings, TRAINING["optimizer"])}

    def measuring(quantity: str) -> Callable[[Config], int]:
        return lambda config: measure(config, quantity)

    return ParameterSchema(
        common=TRAINING,
        conditional={"optimizer": optimizers, "model": models},
        choices={"model": tuple(models)},
        constants={"image_size": image_size},
        measures={quantity: measuring(quantity) for quantity in ("num_parameters", "flops")},
        replaces={"mlp_dim": "mlp_ratio"},
        broken_rule=lambda config: broken_rule(config["model"], config, image_size),
        explain_unknown=partial(_explain_unknown, in_use=[*models, *optimizers]),
    )


def _explain_unknown(name: str, in_use: list[str]) -> str | None:
    if owners := [owner for owner, own in {**FAMILIES, "timm models": TIMM, **OPTIMIZERS}.items() if name in own]:
        return f"This is a setting of {', '.join(owners)}, and the sweep uses only {', '.join(in_use)}. Remove it."
    if name in ("image_size", "channels"):
        return "This is the same for all trials. Move it to `data`."
    return "unknown parameter. Did you mean 'lr'?" if name == "learning_rate" else None
