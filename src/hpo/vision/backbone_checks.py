"""Checks a sweep file's use of outside backbones, for slips that would otherwise show only in its results."""

from collections.abc import Iterator
from typing import Any

from hpo.config.building import possible_values
from hpo.config.document import Document
from hpo.config.domains import Choice
from hpo.config.parameters import ParameterReader
from hpo.config.settings import Settings
from hpo.core.errors import InputError
from hpo.core.hyperparameter import Hyperparameter
from hpo.models.architectures import TIMM, declarations_of, is_backbone, weights_key
from hpo.vision.model_factory import ModelFactory


def extreme_values(document: Document, settings: Settings, declared: Hyperparameter) -> list[Any]:
    """The values that the sweep file lists for a parameter, and the ends of its ranges."""
    if declared.name not in settings.parameters:
        return []
    cases = ParameterReader(document, [declared], None).read(declared.name, settings.parameters[declared.name]).cases
    domains = (case.domain for case in cases)
    return [value for each in domains for value in (each.values if isinstance(each, Choice) else (each.low, each.high))]


def pretrained_keys(document: Document, settings: Settings, models: list[str]) -> list[tuple[str, str | None]]:
    """The `weights_key` of every set of pretrained weights that some trial may start from."""

    def configs(model: str) -> Iterator[dict[str, Any]]:
        declared = declarations_of(model)
        for weights in possible_values(document, settings, declared["weights"]) if "weights" in declared else [None]:
            for pretrained in possible_values(document, settings, declared["pretrained"]):
                yield {"model": model, "weights": weights, "pretrained": pretrained}

    keys = (weights_key(config) for model in filter(is_backbone, models) for config in configs(model))
    return [key for key in dict.fromkeys(keys) if key]


def require_usable(document: Document, settings: Settings, factory: ModelFactory, model: str, sizes: list[int]) -> None:
    """Refuses a backbone that no trial could train. Single sizes that it cannot take are only never drawn."""
    working = next((size for size in sorted(sizes, reverse=True) if not factory.backbone_fault(model, size)), None)
    if working is None:
        size = max(sizes)
        raise document.error(
            ("parameters", "model"),
            f"{model} cannot take {size} px images: {factory.backbone_fault(model, size)}. "
            "Choose another image_size, such as the one that it was published for, or another model.",
        )
    has_drop_path = any(extreme_values(document, settings, TIMM["drop_path"]))
    is_conditional = "when" in str(settings.parameters.get("drop_path"))
    if has_drop_path and not is_conditional and factory.backbone_fault(model, working, drop_path=True):
        raise document.error(
            ("parameters", "drop_path"), f"{model} has no stochastic depth. Remove this, or add a `when`."
        )


def slips(document: Document, settings: Settings, models: list[str]) -> list[InputError]:
    """Settings that train, but hardly as they were meant to."""
    pretrained = {model for model, _ in pretrained_keys(document, settings, models)}
    from_scratch = next((model for model in models if is_backbone(model) and model not in pretrained), None)
    consequences = {"freeze": "layers would stay as they were drawn at random", "fit_head": "this has no effect"}
    return [
        document.error(
            ("parameters", name),
            f"{from_scratch} starts from random weights, so {consequence}. Add `pretrained: true`, or remove `{name}`.",
        )
        for name, consequence in consequences.items()
        if from_scratch and any(extreme_values(document, settings, TIMM[name]))
    ]
