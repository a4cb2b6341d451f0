"""The hyperparameters of an image sweep's models and optimizers, with their rules, as the search space reads them."""

from collections.abc import Callable
from functools import partial

from hpo.config.building import possible_values
from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.formatting import count
from hpo.core.hyperparameter import Config, Declarations
from hpo.core.task import ParameterSchema
from hpo.models.architectures import (
    DINOV2,
    FAMILIES,
    MODELS,
    MOST_PARAMETERS,
    TIMM,
    broken_rule,
    is_backbone,
    published_model,
)
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING, is_linear_probe
from hpo.vision.metrics import COSTS

OTHER_MODELS = "of other models"
"""The group of a sweep file's parameters that belong to models which `--set parameters.model` has replaced."""


def parameter_schema(
    document: Document,
    settings: Settings,
    *,
    describe: Callable[[str], Declarations],
    image_size: int,
    measure: Callable[[Config, str], float],
    backbone_fault: Callable[[str, int], str | None] = lambda model, image_size: None,
) -> ParameterSchema:
    """The hyperparameters of the models and optimizers that this sweep file names.

    Args:
        describe: Gives the hyperparameters of a model.
        measure: Gives a configuration's `num_parameters`, `flops` or `latency_ms`.
        backbone_fault: Says why an outside backbone cannot take an image size.
    """
    with document.blame("parameters", "model"):
        models = {model: describe(model) for model in possible_values(document, settings, TRAINING["model"])}
    optimizers = {name: OPTIMIZERS[name] for name in possible_values(document, settings, TRAINING["optimizer"])}

    choices = {"model": tuple(models)}
    if document.is_overridden(("parameters", "model")):
        in_use = {name for declarations in models.values() for name in declarations}
        declared = (TIMM, DINOV2, *FAMILIES.values())
        others = {name: each for own in declared for name, each in own.items() if name not in in_use}
        written = (name for name in settings.parameters if not document.is_overridden(("parameters", name)))
        if unused := {name: others[name] for name in written if name in others}:
            models = {**models, OTHER_MODELS: unused}
        choices = {}  # The file's conditions may name any of its own models.

    def measuring(quantity: str) -> Callable[[Config], float]:
        return lambda config: measure(config, quantity)

    def rule_broken_by(config: Config) -> str | None:
        model, size = config["model"], config.get("image_size", image_size)
        if is_backbone(model) and (fault := backbone_fault(model, size)):
            return f"image_size ({size}) does not suit {model}: {fault}"
        if is_backbone(model) and config.get("head") == "kernel" and not is_linear_probe(config):
            return "`head: kernel` is not trained, so it needs `fit_head: true`, `freeze: 1` and no augmentation"
        rule = broken_rule(model, config, size)
        if rule is None and model in MODELS and (parameters := measure(config, "num_parameters")) > MOST_PARAMETERS:
            amount = count(parameters) if parameters < 1e15 else "over 1,000T"
            return (
                f"this {model} would have {amount} parameters, and a built-in model may have {count(MOST_PARAMETERS)}"
            )
        return rule

    return ParameterSchema(
        common=TRAINING,
        conditional={"optimizer": optimizers, "model": models},
        choices=choices,
        constants={"image_size": image_size},
        measures={quantity: measuring(quantity) for quantity in COSTS},
        replaces={"mlp_dim": "mlp_ratio"},
        broken_rule=rule_broken_by,
        explain_unknown=partial(
            _explain_unknown, in_use=[name for name in (*models, *optimizers) if name != OTHER_MODELS]
        ),
    )


def _explain_unknown(name: str, in_use: list[str]) -> str | None:
    presets = {model: timm_name for model in in_use if model in MODELS and (timm_name := published_model(model))}
    if name in TIMM and name not in FAMILIES["vit"] and presets:
        model, timm_name = next(iter(presets.items()))
        return f"`{model}` is hpo's own, and has no pretrained weights. For timm's, write `model: {timm_name}`."
    declared = {**FAMILIES, "timm models": TIMM, "DINOv2": DINOV2, **OPTIMIZERS}
    if owners := [owner for owner, own in declared.items() if name in own]:
        return f"This is a setting of {', '.join(owners)}, and the sweep uses only {', '.join(in_use)}. Remove it."
    if name in ("resize", "channels"):
        return "This is the same for all trials. Move it to `data`."
    return "unknown parameter. Did you mean 'lr'?" if name == "learning_rate" else None
