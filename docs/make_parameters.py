"""Writes parameters.md from the declarations of the hyperparameters: python docs/make_parameters.py"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hpo.core.hyperparameter import UNSET, Declarations, Hyperparameter
from hpo.models.architectures import DINOV2, FAMILIES, MODELS, TIMM
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING

PAGE = Path(__file__).with_name("parameters.md")
OPENING = """\
<!-- Written by docs/make_parameters.py. Change the declarations in hpo.training and hpo.models, then run it. -->
# Parameters

These names go under `parameters` in a [sweep file](sweep-file.md#parameters), each as a constant, a list or a range.
One that is left out has its default. A trial has those of training, of its optimizer and of its model."""


def literal(value: Any) -> str:
    return "unset" if value is None or value is UNSET else "`" + json.dumps(value).replace('"', "") + "`"


def values(declared: Hyperparameter) -> str:
    if declared.choices:
        return ", ".join(map(literal, declared.choices))
    if declared.low is None:
        return declared.allowed
    kind = "integer" if declared.kind is int else "number"
    limits = f"≥{declared.low:g}" if declared.high is None else f"{declared.low:g}–{declared.high:g}"
    return f"{kind} {limits}" + (f", or `{declared.keyword}`" if declared.keyword else "")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def parameters(declarations: Declarations) -> str:
    rows = ([literal(name), values(each), literal(each.default), each.doc] for name, each in declarations.items())
    return table(["Parameter", "Values", "Default", "Meaning"], rows)


def optimizers() -> list[str]:
    declared = {name: each for own in OPTIMIZERS.values() for name, each in own.items()}
    meanings = ([literal(name), values(each), each.doc] for name, each in declared.items())
    defaults = (
        [literal(optimizer), *(literal(own[name].default) if name in own else "" for name in declared)]
        for optimizer, own in OPTIMIZERS.items()
    )
    return [
        table(["Parameter", "Values", "Meaning"], meanings),
        "Each optimizer has its own defaults. An empty cell is a parameter that it does not have.",
        table(["`optimizer`", *map(literal, declared)], defaults),
    ]


def family(name: str) -> list[str]:
    presets = (
        [literal(model), literal(dict(preset.defaults))]
        for model, preset in MODELS.items()
        if preset.family == name and preset.defaults
    )
    return [
        f"## `model: {name}`",
        parameters(FAMILIES[name]),
        "These models have the same parameters, with other defaults:",
        table(["`model`", "Defaults"], presets),
    ]


def page() -> str:
    blocks = [
        OPENING,
        "## Training",
        parameters(TRAINING),
        "## Optimizers",
        *optimizers(),
        *(block for name in FAMILIES for block in family(name)),
        "## `model: timm/NAME` and `model: hf/OWNER/NAME`",
        parameters(TIMM),
        "An `hf/` model has no `weights`, and its `pretrained` is `true` by default. A DINOv2 also has these:",
        parameters(DINOV2),
        "[Backbones](backbones.md) explains them. The parameters of a [builder](models.md#your-own) are its arguments.",
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
