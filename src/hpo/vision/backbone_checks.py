"""Checks a sweep file's use of outside backbones, for mistakes that would otherwise show only in its results."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpo.config.building import possible_values
from hpo.config.document import Document
from hpo.config.domains import Choice
from hpo.config.parameters import ParameterReader
from hpo.config.settings import Settings
from hpo.core.hyperparameter import Hyperparameter
from hpo.models.architectures import (
    NEED_PRETRAINED,
    TIMM,
    declarations_of,
    is_backbone,
    random_weights_fault,
    weights_key,
)
from hpo.models.card import CARD_KEY, ModelCard
from hpo.storage.files import read_header
from hpo.storage.ledger import Ledger
from hpo.vision.model_factory import ModelFactory


def extreme_values(document: Document, settings: Settings, declared: Hyperparameter) -> list[Any]:
    """The values that the sweep file lists for a parameter, and the ends of its ranges."""
    if declared.name not in settings.parameters:
        return []
    cases = ParameterReader(document, [declared], None).read(declared.name, settings.parameters[declared.name]).cases
    domains = (case.domain for case in cases)
    return [value for each in domains for value in (each.values if isinstance(each, Choice) else (each.low, each.high))]


def _starting_points(document: Document, settings: Settings, models: list[str]) -> Iterator[dict[str, Any]]:
    """Every combination of a backbone with the sweep's values of `weights` and `pretrained`."""
    for model in filter(is_backbone, models):
        declared = declarations_of(model)
        for weights in possible_values(document, settings, declared["weights"]) if "weights" in declared else [None]:
            for pretrained in possible_values(document, settings, declared["pretrained"]):
                yield {"model": model, "weights": weights, "pretrained": pretrained}


def pretrained_keys(document: Document, settings: Settings, models: list[str]) -> list[tuple[str, str | None]]:
    """The `weights_key` of every set of pretrained weights that some trial may start from."""
    keys = map(weights_key, _starting_points(document, settings, models))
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


def require_pretrained(document: Document, settings: Settings, models: list[str]) -> None:
    """Refuses `freeze` and `fit_head` for a backbone that starts from random weights.

    Where conditions may keep them apart, `random_weights_fault` judges each configuration instead.
    """
    configs = list(_starting_points(document, settings, models))
    from_scratch = [config["model"] for config in configs if weights_key(config) is None]
    for name in NEED_PRETRAINED:
        if not from_scratch or not any(extreme_values(document, settings, TIMM[name])):
            continue
        has_when = any("'when'" in str(settings.parameters.get(each)) for each in (name, "pretrained", "weights"))
        some_are_pretrained = len(from_scratch) < len(configs)
        if some_are_pretrained and (has_when or settings.constraints):
            continue
        way_out = "Give it a `when` that leaves such trials out" if some_are_pretrained else "Add `pretrained: true`"
        fault = random_weights_fault({"model": from_scratch[0], "pretrained": False, name: True})
        raise document.error(("parameters", name), f"{fault}. {way_out}, or remove `{name}`.")


def require_same_input(
    document: Document, factory: ModelFactory, keys: list[tuple[str, str | None]], earlier: Ledger
) -> None:
    """Refuses to continue a sweep whose checkpoints gave a backbone other pixels or pooling than it would get now."""
    for trial in earlier.trials:
        key, weights = weights_key(trial.config), earlier.checkpoints.best_weights(trial, verify=False)
        header = read_header(weights) if weights and key in keys else None
        if header is None:
            continue
        before, now = ModelCard.from_json(header[CARD_KEY]), factory.card(trial.config)
        if _pooling(before) != _pooling(now) or not np.allclose(
            before.mean + before.std, now.mean + now.std, atol=1e-5
        ):
            raise document.error(
                ("parameters", "model"),
                f"Trial {trial.number} gave {trial.config['model']} other pixels or pooling than it would get now, so "
                "new trials would not compare with it. Its processor has changed, or an earlier hpo did not run it as "
                "published. Remove this model, or start a new sweep with --set name=NEW_NAME.",
            )


def _pooling(card: ModelCard) -> tuple[object, ...]:
    """All but the normalisation's values that decides a backbone's features."""
    return len(card.mean), card.bgr, card.classifier_pooling, (card.architecture or {}).get("model_type")
